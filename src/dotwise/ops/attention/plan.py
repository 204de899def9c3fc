"""The plans of attention: which kernels run a pass, and with which tiles.

A main kernel holds a tile of tokens in pieces, by one of the schemes in `ATTENTION_SCHEMES`, and streams
blocks of other tokens past it. Each warpgroup takes `GROUP_ROWS` of the tile's rows. A head's channels come
in chunks of one width. The guard flags a head that the split may have spoiled, and a later kernel recomputes
it.

A target with `has_wgmma` can run the warp-specialised kernels. From the Triton version `COPIES_OPERANDS` on,
a held piece takes twice the registers.

`Channels` takes a head's size, and the width of the chunks that it is held in. `problem.batch[-1]` query
heads share each key head.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from dotwise.hardware import COPIES_OPERANDS, Gpu, Target, toolchain
from dotwise.numerics.attention import ATTENTION_SCHEMES
from dotwise.numerics.schemes import Scheme
from dotwise.ops.attention import schedule
from dotwise.ops.attention.kernels.constants import GROUP_ROWS, Channels, Form, Tile
from dotwise.ops.attention.problem import Problem

Role = Literal["forward", "queries", "both", "keys", "values"]
"""What a main kernel computes: the output, or a gradient. "both" means those of the keys and the values."""

LARGEST_HEAD = 256
"""The largest head size that the kernels take."""
LEAST_CHUNK = 32
"""A head that is wider than this is cut into no narrower chunks."""
LEAST_BLOCK = 32
"""TMA moves no fewer query statistics at a time."""
SLAB = 32
"""The channels that a program of the split pass takes, which fill a cache line."""

CACHED_BYTES = 2**24
"""The bytes of pieces that the heads which run side by side may stream, so that they stay in L2."""
SPARE_BYTES = 1024
"""The shared memory that is left for barriers and the compiler's reductions."""
STATISTICS_BYTES = 16
"""The bytes of statistics for each query that streams past keys."""


class Step(NamedTuple):
    """One launch of a main kernel."""

    role: Role
    tile: Tile
    head_group: int = 1
    """How many heads take their tiles in step."""

    @property
    def of_keys(self) -> bool:
        """Whether the kernel holds keys, and streams queries past them."""
        return self.role not in ("forward", "queries")

    @property
    def kernel(self) -> str:
        return "keys" if self.of_keys else self.role


@dataclass(frozen=True)
class Plan:
    """The kernels and tiles of one pass, forward or backward."""

    scheme: Scheme
    keys: Channels
    values: Channels
    steps: tuple[Step, ...]
    descriptors: bool = False
    warp_specialised: bool = False

    varying: ClassVar = ("steps",)
    """The fields that may differ between calls which share their compiled kernels."""

    @property
    def backward(self) -> bool:
        return self.steps[0].role != "forward"

    @property
    def slab(self) -> int:
        return min(SLAB, self.keys.width, self.values.width)

    @property
    def redo_rows(self) -> int:
        """The tokens in a tile of the kernels that recompute flagged heads in float64."""
        return 32 if max(self.keys.whole, self.values.whole) <= 64 else 16

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's pieces in both streamed operands."""
        return 2 * self.scheme.pieces * (self.keys.padded + self.values.padded)

    def name(self, kernel: str, tile: Tile | None = None) -> str:
        """Return a kernel's name in routes and warnings."""
        kind = "_specialised" if tile and self.warp_specialised else ""
        tiles = f", {tile} tiles" if tile else ""
        return f"dotwise_attention_{kernel}{kind} ({self.scheme.name}, heads of {self.keys.size}{tiles})"

    @property
    def kernels(self) -> frozenset[str]:
        main = (self.name(step.kernel, step.tile) for step in self.steps)
        return frozenset((*main, self.name("split"), self.name("redo")))

    def form(self, problem: Problem, mask_adjacent: bool) -> Form:
        """Return the options that are compiled into this plan's kernels for such a problem."""
        masks = problem.mask == "boolean", problem.mask == "bias", mask_adjacent
        options = problem.dropout > 0, self.descriptors, self.warp_specialised
        return Form(ATTENTION_SCHEMES[self.scheme.name], self.keys, self.values, *masks, *options)

    def __str__(self) -> str:
        return ", ".join(f"{step.role} in {step.tile} tiles" for step in self.steps)


def in_chunks(size: int, widest: int) -> Channels:
    """Cut a head's channels into the fewest chunks that waste least."""
    whole = Channels(size, 16).whole
    widths = whole, max(whole // 4, min(whole, LEAST_CHUNK))
    return min((Channels(size, min(width, widest)) for width in widths), key=lambda each: each.padded)


def make_plans(problem: Problem, scheme: Scheme, gpu: Gpu, backward: bool) -> list[Plan]:
    """List the plans that are worth an estimate. They differ in their tiles alone."""
    target, size = gpu.target, max(problem.key_size, problem.value_size)
    # A chunk's product needs registers beside the sum that it joins.
    widest = 64 if backward or size > 128 else 128
    keys, values = in_chunks(problem.key_size, widest), in_chunks(problem.value_size, widest)
    plan = Plan(scheme, keys, values, (), target.descriptors, target.has_wgmma)
    # Registers hold the sums of both gradients only for small heads.
    apart: tuple[Role, ...] = ("both",) if size <= 64 else ("keys", "values")
    roles: tuple[Role, ...] = ("queries", *apart) if backward else ("forward",)
    tiles = _specialised_tile if target.has_wgmma else _portable_tile
    choices = [[Step(role, tiles(role, problem, plan)) for role in roles]]
    if (first := choices[0][0]).tile.groups == 3:
        # Smaller tiles waste less of a short or ragged length.
        choices.append([first._replace(tile=replace(first.tile, rows=2 * GROUP_ROWS))])
    return [
        replace(
            plan,
            steps=tuple(
                _with_head_group(_fitted(step, problem, plan, target), problem, plan, gpu) for step in steps
            ),
        )
        for steps in choices
    ]


def _specialised_tile(role: Role, problem: Problem, plan: Plan) -> Tile:
    """Return the largest tile that spills few registers or none."""
    size, single = max(plan.keys.padded, plan.values.padded), plan.scheme.pieces == 1
    if size > 128:
        return Tile(rows=128 if single else 64, block=32, stages=4)
    long = single and not (problem.mask or problem.dropout)
    if role == "forward":
        return Tile(rows=192 if size <= 64 else 128, block=128 if long else 64, stages=4, in_registers=1)
    small = size <= (32 if problem.mask else 64) and (role == "queries" or problem.bias_grad)
    held = plan.scheme.pieces if small else 1
    if toolchain.table_version() >= COPIES_OPERANDS and not single and size > 32 and role != "values":
        held -= 1
    prefetch_mask = small and role == "queries" and problem.mask is not None
    return Tile(
        rows=128,
        block=128 if small and long else 64,
        stages=4,
        in_registers=held,
        prefetch_mask=prefetch_mask,
    )


def _portable_tile(role: Role, problem: Problem, plan: Plan) -> Tile:
    size = max(plan.keys.padded, plan.values.padded)
    if size > 128:
        return Tile(rows=16, block=16, stages=1)
    return Tile(rows=64, block=64 if size <= 64 and role == "forward" else 32, stages=2)


def _fitted(step: Step, problem: Problem, plan: Plan, target: Target) -> Step:
    """Give a step no more stages than shared memory holds, and shorter blocks if that would leave a single
    one."""
    tile, both = step.tile, step.role not in ("forward", "values")
    held = 2 * (plan.scheme.pieces - tile.in_registers) * (plan.keys.padded + plan.values.padded * both)
    outgoing = 4 * tile.block * (problem.bias_grad and step.of_keys and both)
    room = target.shared_memory - SPARE_BYTES - tile.rows * (held + outgoing)
    stages = room // (tile.block * (plan.token_bytes + STATISTICS_BYTES * step.of_keys))
    if stages < 2 and tile.block > LEAST_BLOCK:
        return _fitted(step._replace(tile=replace(tile, block=tile.block // 2)), problem, plan, target)
    return step._replace(tile=replace(tile, stages=max(min(tile.stages, stages), 1)))


def _with_head_group(step: Step, problem: Problem, plan: Plan, gpu: Gpu) -> Step:
    """Choose how many heads take their tiles in step. That helps only causal tiles, whose lengths differ."""
    if not problem.causal:
        return step
    group = problem.batch[-1]
    fitting = CACHED_BYTES // ((group * problem.queries if step.of_keys else problem.keys) * plan.token_bytes)
    most = max(fitting, 1) * (1 if step.of_keys else group)
    if not plan.warp_specialised:
        return step._replace(head_group=most)
    work = schedule.find_work(problem, step.tile.rows, step.tile.block, step.of_keys)
    return step._replace(head_group=schedule.best_head_group(work, most, gpu.sms))
