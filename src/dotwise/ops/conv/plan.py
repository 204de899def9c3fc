"""The plans of a convolution: which kernels can compute a pass, and with which tiles.

fprop is the forward pass, dgrad the input's gradient, and wgrad the weight's. A tap is one position of the
filter. The split cuts each value into 16-bit pieces, and lays an image out in **cells**, each a pixel or a
zero of the padding. With a stride of s, every s-th pixel of an axis belongs to the same **phase**. In dgrad
one cell then makes s pixels of the result, which is that axis's entry in `spreads`.

A window is the part of an image that one output pixel sums over, and a chunk is as many channels as one block
holds. `Grids` holds the grids of a pass's two operands, and how the taps move over the first. A target with
`has_wgmma` can run the warp-specialised kernels. wgrad sums over blocks of `CELL_UNIT` cells.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import ClassVar, NamedTuple

from dotwise.hardware import Gpu, Target
from dotwise.numerics.bounds import truncation_share
from dotwise.numerics.schemes import Scheme
from dotwise.ops.conv.grid import CELL_UNIT, Grids
from dotwise.ops.conv.problem import Pass, Problem

NARROW_CHUNK, WIDE_CHUNK = 32, 64
"""The two widths of a chunk, in channels."""
MIN_SLICE = 512
"""The fewest cells in a slice of wgrad. With fewer, adding up the slices' partial sums would not pay."""
# This caps the number of pipeline stages in shared memory, however many would fit.
MOST_STAGES = 8
SPARE_BYTES = 2**10
"""The shared memory that a program needs beside its stages."""

SHAPES = {
    3: [
        (128, 128, WIDE_CHUNK, 8),
        (128, 64, WIDE_CHUNK, 4),
        (128, 128, NARROW_CHUNK, 8),
        (256, 64, NARROW_CHUNK, 8),
        (256, 32, NARROW_CHUNK, 4),
    ],
    1: [
        (128, 256, WIDE_CHUNK, 8),
        (128, 128, WIDE_CHUNK, 4),
        (256, 64, WIDE_CHUNK, 4),
        (128, 128, NARROW_CHUNK, 4),
        (256, 32, NARROW_CHUNK, 4),
    ],
}
"""A Hopper tile's m, n, width and warps, by the products in the scheme. Two programs of four warps share an
SM, so that one multiplies while the other stores."""


@dataclass(frozen=True)
class Tile:
    """A tile of m windows by n filters. In wgrad its m rows are the channels of some taps."""

    m: int
    n: int
    width: int
    """The channels in a chunk."""
    k: int
    """The values of K in a block."""
    warps: int
    stages: int
    shrinkage: float = 0.0
    """The share of a sum that is given back for the tensor cores' truncation."""

    @property
    def programs_per_sm(self) -> int:
        """The number of programs that share an SM."""
        return 8 // self.warps


@dataclass(frozen=True)
class Plan:
    """The kernel and the tile of one pass on the tensor cores."""

    scheme: Scheme
    is_wgrad: bool
    tile: Tile
    warp_specialised: bool
    slices: int = 1
    """Into how many parts the cells of wgrad are cut, at most."""

    varying: ClassVar = ("slices",)
    """The fields that may differ between calls which share their compiled kernels."""

    def __str__(self) -> str:
        slices = f", pixels in up to {self.slices} slices" if self.slices > 1 else ""
        return f"a product for each tap, {self.tile.m}x{self.tile.n} tiles{slices}"

    def name(self, kernel: str) -> str:
        """Return the name of one of the plan's kernels in routes and warnings."""
        tile, result = self.tile, "weight" if self.is_wgrad else "images"
        if kernel != "product":
            return f"dotwise_conv_{kernel}[{self.scheme.name}, {result}]"
        variant = f"{self.scheme.name}, {tile.m}x{tile.n}x{tile.width}"
        return f"dotwise_conv_{result}{'_specialised' * self.warp_specialised}[{variant}]"

    @property
    def kernels(self) -> frozenset[str]:
        return frozenset(
            map(self.name, ("prepare", "split", "product", "guard", *["reduce"] * self.is_wgrad))
        )


class Work(NamedTuple):
    """The chunks, rows and tiles into which a plan cuts a problem."""

    chunks: tuple[int, int]
    """The number of chunks in a group of each operand."""
    rows: tuple[int, int]
    """The number of rows of each operand's pieces."""
    down: int
    across: int
    depth: int
    """The number of cells in a slice of wgrad."""
    slices: int
    tiles: int


def find_work(problem: Problem, grids: Grids, plan: Plan) -> Work:
    """Count the chunks, rows and tiles of a problem under a plan."""
    (a, b, out), tile, groups = problem.images, plan.tile, problem.window.groups
    chunks = ceil(a.channels / tile.width), ceil(b.channels / tile.width)
    first, second = (groups * n * grid.phases * grid.cells for n, grid in zip(chunks, grids[:2], strict=True))
    if not plan.is_wgrad:
        down, across = ceil(grids.windows / tile.m), ceil(out.channels / tile.n)
        return Work(chunks, (first, second), down, across, 0, 1, groups * prod(grids.spreads) * down * across)
    down, across = ceil(problem.taps * chunks[0] * tile.width / tile.m), ceil(b.channels / tile.n)
    depth = ceil(grids.windows / plan.slices / CELL_UNIT) * CELL_UNIT
    slices = ceil(grids.windows / depth)
    return Work(chunks, (first, second), down, across, depth, slices, groups * slices * down * across)


def make_plans(problem: Problem, grids: Grids, scheme: Scheme, gpu: Gpu) -> Iterator[Plan]:
    """Yield a plan for each tile that the card has, and for wgrad with each useful number of slices."""
    target, is_wgrad = gpu.target, problem.kind is Pass.WGRAD
    assert target.unit is not None
    for shape in (_specialised if target.has_wgmma else _portable)(scheme, target, is_wgrad):
        # The error of a weight's gradient passes through no further layer.
        tile = shape if is_wgrad else replace(shape, shrinkage=truncation_share(scheme, shape.k, target.unit))
        yield (plan := Plan(scheme, is_wgrad, tile, target.has_wgmma))
        if is_wgrad:
            tiles, most = find_work(problem, grids, plan).tiles, grids.windows // MIN_SLICE
            counts = {min(waves * tile.programs_per_sm * gpu.sms // tiles, most) for waves in range(1, 7)}
            yield from (replace(plan, slices=count) for count in sorted(counts) if count > 1)


def _specialised(scheme: Scheme, target: Target, is_wgrad: bool) -> Iterator[Tile]:
    """Yield Hopper's tiles, each with as many stages as shared memory holds."""
    for rows, columns, width, warps in SHAPES[scheme.products]:
        tile = Tile(rows, columns, width, width, warps, 0)
        room = (target.shared_memory // tile.programs_per_sm - SPARE_BYTES) // (
            2 * scheme.pieces * (rows + columns)
        )
        # Blocks of cells may be shallower than a chunk is wide, which is faster than having two stages.
        depth = NARROW_CHUNK if is_wgrad and room < 3 * width else width
        yield replace(tile, k=depth, stages=min(room // depth, MOST_STAGES))


def _portable(scheme: Scheme, target: Target, is_wgrad: bool) -> Iterator[Tile]:
    """Yield the tiles of the kernels in plain Triton."""
    assert target.unit is not None
    depth = min(target.unit.block_depth(scheme), WIDE_CHUNK)
    for width in (WIDE_CHUNK, NARROW_CHUNK):
        if is_wgrad:
            yield Tile(width, width, width, depth, 4, 2)
        elif width <= depth:
            yield Tile(64, 64, width, width, 4, 2)
