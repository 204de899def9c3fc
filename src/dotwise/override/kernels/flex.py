"""Float32 FlexAttention on the tensor cores: Inductor's own kernels, with `tl_dot` and tiles that suit it.

A graph that asks for this holds a mark among its kernel options. So each state of the drop-in has its own
graph, and the backward pass follows the forward pass.

`FLEX_ATTENTION_MARK` is Inductor's kernel option for the precision of its dots. A `Choice` is the drop-in's
precision, with the operators that it covers. `regions` knows the modules to which `assign` has given a
precision. A target with `has_wgmma` can run the warp-specialised kernels. `torch.compile` takes the result of
a `read_while_tracing` function as a constant.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

from dotwise.hardware import Target, devices
from dotwise.numerics.schemes import is_float32
from dotwise.override.kernels import ALWAYS_RAISE_MARK, FLEX_ATTENTION_MARK
from dotwise.runtime import regions
from dotwise.runtime.choices import Choice
from dotwise.runtime.compat import dynamo, flex
from dotwise.runtime.compat.flex import Options, Pass
from dotwise.runtime.settings import torch_setting


class Tile(NamedTuple):
    """A program holds a tile of tokens, and streams blocks of others past them."""

    held: int
    streamed: int
    warps: int


_FINE = Tile(32, 32, 4), Tile(16, 16, 4)
TILES: dict[Pass, dict[int, tuple[Tile, ...]]] = {
    "forward": {128: (Tile(128, 64, 8), Tile(64, 64, 4), *_FINE), 256: _FINE},
    "backward": {64: (Tile(128, 32, 8), Tile(64, 32, 4), *_FINE), 128: _FINE, 256: _FINE[1:]},
    "decoding": {128: (Tile(64, 64, 4), Tile(128, 32, 8), Tile(64, 16, 4))},
}
"""The fastest tiles on an H200 for heads up to each size, and smaller ones for a finer block mask."""

_SIZES = {"forward": ("M", "N"), "backward": (("N1", "M2"), ("M1", "N2")), "decoding": ("", "N")}
"""Inductor's names for the held and the streamed tokens. In decoding, a program holds all the queries."""
_LEVEL = "'highest'"
_DOT = """

from dotwise.language import tl_dot

@triton.jit
def dot_at_level(a, b, acc=None, input_precision: tl.constexpr = None):
    return tl_dot(a, b, input_precision, acc)
"""

is_on = is_asked = False
"""Whether the drop-in takes attention, and whether at float32's accuracy. Compiled code depends on both."""


def follow(choice: Choice) -> None:
    """Make FlexAttention follow the choice that holds for the whole process, and any assignment."""
    global is_on, is_asked
    is_on = choice.covers("attention")
    is_asked = is_on and is_float32(choice.precision)
    if is_on or regions.in_use:
        install()


@cache
def install() -> None:
    flex.edit_options(_mark_if_on)
    flex.edit_kernels(_tune, _rewrite)


def marked(options: Options, is_float32_asked: bool) -> Options:
    """Return the kernel options with the mark, unless they or PyTorch's flag may choose the dots."""
    if FLEX_ATTENTION_MARK in options:
        is_wanted = options[FLEX_ATTENTION_MARK] != "'ieee'" and is_float32_asked
    else:
        is_wanted = not _allows_tf32() or is_float32_asked
    return {**options, ALWAYS_RAISE_MARK: True} if is_wanted else options


def tiles_for(kind: Pass, head: int, target: Target) -> tuple[Tile, ...]:
    """Return a pass's tiles, the fastest first, or none where PyTorch's kernel is to stay."""
    table = TILES[kind] if target.has_wgmma and target.rates else {}
    return next((tiles for most, tiles in table.items() if head <= most), ())


def _mark_if_on(query: torch.Tensor, options: Options) -> Options:
    """Return FlexAttention's kernel options, with our mark if this float32 call on a GPU is ours."""
    if query.dtype is not torch.float32 or not _is_on_a_gpu(query):
        return options
    # A module that is compiled as a whole runs its own hooks outside the graph.
    if regions.in_use and _is_assigned_float32():
        return marked(options, is_float32_asked=True)
    return marked(options, is_asked) if is_on else options


@dynamo.read_while_tracing
def _is_assigned_float32() -> bool:
    return is_float32(regions.precision_in_force())


def _is_on_a_gpu(query: torch.Tensor) -> bool:
    return query.is_cuda


@dynamo.read_while_tracing
def _allows_tf32() -> bool:
    return torch_setting("cuda") == "tf32"


def _tune(kind: Pass, layout: Any, options: Options) -> Options | None:
    """Return a marked kernel's options with our tile and the level, or None to leave it as it is."""
    if ALWAYS_RAISE_MARK not in options or layout.dtype is not torch.float32:
        return None
    if (target := devices.locate(layout.device).target()) is None:
        return None
    head = max(options["QK_HEAD_DIM_ROUNDED"], options["V_HEAD_DIM_ROUNDED"])
    if (tile := next((x for x in tiles_for(kind, head, target) if _fits(kind, x, options)), None)) is None:
        return None
    held, streamed = _SIZES[kind]
    sizes = {f"BLOCK_{x}": tile.held for x in held} | {f"BLOCK_{x}": tile.streamed for x in streamed}
    # With one stage, the tensors that a `score_mod` reads take no shared memory. It is the fastest too.
    launch = {"num_warps": tile.warps, "num_stages": 1, "USE_TMA": False, FLEX_ATTENTION_MARK: _LEVEL}
    return {name: x for name, x in options.items() if name != ALWAYS_RAISE_MARK} | sizes | launch


def _fits(kind: Pass, tile: Tile, options: Options) -> bool:
    """Return whether a tile divides the mask's blocks, and in decoding holds all the queries."""
    queries, keys = options["SPARSE_Q_BLOCK_SIZE"], options["SPARSE_KV_BLOCK_SIZE"]
    if kind == "decoding":
        return tile.held >= options["BLOCK_M"] and keys % tile.streamed == 0
    return queries % tile.held == keys % tile.held == 0


def _rewrite(source: str, options: Options) -> str:
    """Put `tl_dot` in place of each dot of a kernel that `_tune` has given the level."""
    return (
        source.replace("tl.dot(", "dot_at_level(") + _DOT
        if options.get(FLEX_ATTENTION_MARK) == _LEVEL
        else source
    )
