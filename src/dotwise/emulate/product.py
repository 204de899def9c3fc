"""`emulate.matmul`: check a call, and work through its result a tile at a time.

`as_host` gives the bits of `dotwise.matmul`, and `as_dot` those of a `tl_dot` inside a user's kernel. A
`DotPlan` says which of Triton's modes a dot takes, and whether `tl_dot` cuts the pieces by hand.

A format is `narrow` if its range is smaller than float32's.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
import torch

from dotwise.emulate import scaled
from dotwise.emulate.dot import could_overflow, dot
from dotwise.emulate.numbers import Array
from dotwise.emulate.operands import Operands, Values, read_operands
from dotwise.emulate.targets import find_modelled
from dotwise.emulate.units import k_panels
from dotwise.hardware import Dot, Target, toolchain
from dotwise.hardware.dot_plan import DotPlan, plan_dot, plan_float32
from dotwise.numerics.schemes import IEEE, SCHEMES, Level, Scheme, lookup

TILE = 4096
"""The elements of the result in one tile. A step's products for this many stay in the CPU's cache."""

# A block of K divides the 16 terms of the deepest instruction, or is a multiple of them.
BLOCK_UNIT = 16


def matmul(
    a: Values,
    b: Values,
    c: Values | None = None,
    *,
    target: str,
    precision: str = "ieee",
    block_k: int | None = None,
) -> Values:
    """Return the bits of `tl_dot(a, b, precision, acc=c)` on that target, in float32, for operands of any
    size.

    They are tensors or NumPy arrays of float32, float16 or bfloat16, in the shapes that `torch.matmul` takes.
    With `block_k` it is a loop of such dots along K. "fp16x3" and "fp16x1" give the bits of `dotwise.matmul`,
    plus c. A level takes the dot that it would for a tile of the whole result. A NaN stands for any NaN.
    """
    entry, chosen = find_modelled(target), lookup(precision)
    operands = read_operands(a, b, c, chosen)
    check_block(block_k, chosen)
    if isinstance(chosen, Level):
        plan = plan_dot(entry, toolchain.table_version(), "fp32", chosen, tile_of(operands, block_k))
        result = as_planned(operands, entry, plan, block_k)
    elif chosen.format.narrow:
        result = as_host(operands, entry, chosen)[0]
    else:
        result = as_dot(operands, entry, chosen, block_k)
    return operands.hand_back(torch.from_numpy(result), a)


def tile_of(operands: Operands, block_k: int | None) -> Dot:
    """Return the tile of a kernel that computes each whole matrix of the result in one program."""
    m, n, k = (
        1 << max(size - 1, 0).bit_length() for size in (*operands.matrices[-2:], block_k or operands.k)
    )
    return Dot(m, n, k)


def check_block(block_k: Any, precision: Level | Scheme) -> None:
    """Raise ValueError unless `block_k` is None, or a depth that a loop of dots at that precision can
    have."""
    if block_k is None:
        return
    if isinstance(precision, Scheme) and precision.format.narrow:
        raise ValueError(f"scheme {precision.name!r} has blocks of its own; leave block_k out")
    if not isinstance(block_k, int) or block_k <= 0 or (block_k % BLOCK_UNIT and BLOCK_UNIT % block_k):
        raise ValueError(
            f"block_k must be 1, 2, 4, 8 or a positive multiple of {BLOCK_UNIT}, not {block_k!r}"
        )


def as_dot(operands: Operands, target: Target, scheme: Scheme, block_k: int | None = None) -> Array:
    """Return the bits of `tl_dot` at a scheme, in a loop over blocks of K if `block_k` is given."""
    return as_planned(operands, target, plan_float32(target, scheme, tile_of(operands, block_k)), block_k)


def as_planned(operands: Operands, target: Target, plan: DotPlan, block_k: int | None) -> Array:
    """Return the bits of a loop of dots by that plan, whose guard sees all rows and columns of a block."""
    depth, exact = block_k or max(operands.k, 1), plan_float32(target, IEEE, plan.dot)
    blocks = zip(*(k_panels(x.cpu().numpy(), depth) for x in (operands.a, operands.b.mT)), strict=True)
    plans = [exact if plan.guarded and could_overflow(*each) else plan for each in blocks]

    def loop(a: Array, b: Array, c: Array | None) -> tuple[Array]:
        total = np.zeros((*a.shape[:2], b.shape[1]), np.float32) if c is None else c
        for each, x, y in zip(plans, k_panels(a, depth), k_panels(b, depth), strict=True):
            total = dot(target, each, operands.format, x, y, total)
        return (total,)

    return _by_tiles(loop, operands, np.float32)[0]


def as_host(operands: Operands, target: Target, scheme: Scheme) -> list[Array]:
    """Return the result of `dotwise.matmul`, and which elements its guard recomputes."""
    if not scheme.pieces:
        product = as_dot(operands._replace(c=None), target, scheme)
        return [
            product if operands.c is None else product + operands.c.cpu().numpy(),
            np.zeros_like(product, bool),
        ]
    if not target.runs(scheme):
        usable = ", ".join(
            name for name, each in SCHEMES.items() if not each.format.narrow or target.runs(each)
        )
        raise ValueError(f"scheme {scheme.name!r} cannot run on {target.name}; use {usable}")
    return _by_tiles(lambda *tile: scaled.multiply(target, scheme, *tile), operands, np.float32, np.bool_)


def _by_tiles(function: Callable[..., tuple[Array, ...]], operands: Operands, *dtypes: type) -> list[Array]:
    """Call a function on each tile's rows, columns and addend, and gather its results, one for each dtype."""
    operands = operands.to("cpu")
    a, b = (x.numpy()[None] for x in operands.broadcast())
    c = None if operands.c is None else operands.c.numpy()[None]
    results: list[Array] = [np.empty((1, *operands.matrices), dtype) for dtype in dtypes]
    with np.errstate(all="ignore"):
        for batch, rows, columns in _tiles(results[0].shape):
            place = (*batch, rows, columns)
            tiles = function(a[(*batch, rows)], b[(*batch, columns)], None if c is None else c[place])
            for result, tile in zip(results, tiles, strict=True):
                result[place] = tile
    return [result[0] for result in results]


def _tiles(shape: tuple[int, ...]) -> Iterator[tuple[tuple[int | slice, ...], slice, slice]]:
    """Yield the result's tiles, each a stack of matrices along the longest of the batch's dimensions."""
    if 0 in shape:
        return
    *batch, m, n = shape
    width = min(n, max(256, TILE // m))
    height = min(m, TILE // width)
    places: list[Any] = [range(size) for size in batch]
    longest = batch.index(max(batch))
    places[longest] = _slices(batch[longest], TILE // (width * height))
    yield from product(product(*places), _slices(m, height), _slices(n, width))


def _slices(size: int, step: int) -> list[slice]:
    return [slice(first, first + step) for first in range(0, size, step)]
