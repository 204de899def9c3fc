"""The plans of a recurrent layer's kernel: its tiles, and the slices of each step's sums.

A step has phases: a product, and then the cell's pointwise work. A chain is one block of sequences in one
direction. Programs take tiles in order, by drawing tickets from a counter. With `named`, the caller has asked
for a scheme. Otherwise sums of under `SHORT_K` terms take shallow blocks, and under `MIN_K` they take FMA.

A target's `unit` is the model of its tensor cores, and its `block_depth` is the values of K in one block.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from math import ceil
from typing import ClassVar, NamedTuple

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import IEEE, Scheme
from dotwise.ops.gemm.plan import SHORT_K
from dotwise.ops.gemm.rules import MIN_K
from dotwise.ops.recurrent.problem import Problem
from dotwise.runtime.shapes import round_up
from dotwise.split.plan import split_kernel


class Tile(NamedTuple):
    """The sequences and columns of a product's tile, the columns of a cell's tile, and a program's warps."""

    m: int
    n: int
    cell_n: int = 32
    warps: int = 4


TILES = [Tile(16, 32), Tile(16, 64), Tile(32, 64), Tile(64, 64, 64), Tile(128, 128, 128, 8)]
"""The tiles of a step's product on the tensor cores."""
FMA_TILES, FMA_DEPTH = [Tile(16, 32), Tile(32, 64)], 32
"""The tiles of a step's product in plain float32, and the values of K that it takes at a time."""
RESIDENT_UNITS = (32, 64, 128)
"""The sizes to which the kernel that holds a whole weight pads the hidden units."""
RESIDENT_WARPS = 8
"""This many warps of that kernel fill an SM's registers."""
SM_REGISTERS = 2**16
SLICES, STAGES = (1, 2, 4, 8), 3
"""Into how many parts a product's K may be cut, and the stages of its loop."""
WEIGHT_BUFFERS = ("weight", "projection")
"""The names of the buffers that hold the weight of each product in a step."""
COUNTER_PITCH = 32
"""The tickets, and the finished tiles of each chain, are each counted in a cache line of their own."""


@dataclass(frozen=True)
class Plan:
    """A kernel and its tiles. The kernel takes the plan as its `FORM`."""

    scheme: Scheme
    gates: int
    relu: bool
    projected: bool
    backward: bool
    m: int
    """The sequences in a tile. With 1, each program holds the whole weight and runs one sequence."""
    n: int
    cell_n: int
    warps: int
    k: int
    slices: int = 1
    """Into how many parts a product's K is cut, at most."""
    programs: int = field(default=1, repr=False)
    """The number of programs for each SM."""

    cell_m: ClassVar = 16

    def __str__(self) -> str:
        if self.is_resident:
            return "all steps in one launch, with the weight in each SM's registers"
        slices = f", K in {self.slices} slices" if self.slices > 1 else ""
        return f"all steps in one launch, {self.m}x{self.n} tiles{slices}"

    @property
    def is_resident(self) -> bool:
        return self.m == 1

    @property
    def is_spilling(self) -> bool:
        """Whether the weight that a program holds would take all of an SM's registers."""
        return self.gates * self.n**2 >= SM_REGISTERS

    @property
    def name(self) -> str:
        """The kernel's name in routes and warnings."""
        return f"dotwise_recurrent{'_resident' * self.is_resident}[{self.scheme.name}, {self.m}x{self.n}]"

    @property
    def kernels(self) -> frozenset[str]:
        return frozenset([self.name, *[split_kernel(self.scheme)] * bool(self.scheme.pieces)])

    @property
    def cache_key(self) -> str:
        """All that the kernel reads of this plan, as its key in Triton's cache."""
        return repr((self, self.scheme.cache_key, self.cell_m))

    def slice_k(self, k: int) -> int:
        return round_up(ceil(k / self.slices), self.k)

    def count_tiles(self, problem: Problem) -> list[int]:
        """Return the tiles that one chain has in each phase of a step, in the order of the forward pass."""
        counts, widths = list[int](), (problem.units, problem.projection)
        for (n, k), width in zip(problem.products(self.backward), widths, strict=False):
            counts += (
                ceil(n / self.n) * ceil(k / self.slice_k(k)),
                self.m // self.cell_m * ceil(width / self.cell_n),
            )
        return counts

    def count_chains(self, problem: Problem) -> int:
        """Return the number of blocks of sequences in all directions, which do not wait for each other."""
        return problem.directions * ceil(problem.batch / self.m)

    def count_counters(self, problem: Problem) -> int:
        """Return the length of the buffer that counts the tickets and each chain's finished tiles."""
        return (1 + self.count_chains(problem)) * COUNTER_PITCH

    def sums(self, problem: Problem) -> dict[str, tuple[int, ...]]:
        """Return the name and the shape of each product's partial sums."""
        products = zip(WEIGHT_BUFFERS, problem.products(self.backward), strict=False)
        return {f"{x} sums": (self.slices, problem.directions, problem.batch, n) for x, (n, _) in products}


def make_plans(problem: Problem, backward: bool, scheme: Scheme, gpu: Gpu, named: bool) -> Iterator[Plan]:
    """List a pass's plans. A level may take FMA too, and must for short sums, where pieces would err more."""
    assert gpu.target.unit is not None
    cell = problem.gates, problem.cell == "rnn_relu", problem.projection > 0, backward
    shortest = min(k for _, k in problem.products(backward))
    depth = gpu.target.unit.block_depth(scheme) // (2 if shortest < SHORT_K and not named else 1)
    kinds = [(scheme, TILES, depth)] if named or shortest >= MIN_K else []
    kinds += [] if named else [(IEEE, FMA_TILES, FMA_DEPTH)]
    for each, tiles, k in kinds:
        stage = 4 * k * STAGES
        fitting = (x for x in tiles if (x.m + x.n) * stage <= gpu.target.shared_memory)
        for tile, slices in product(fitting, (x for x in SLICES if x == 1 or x * k <= shortest)):
            # A forward cell is longer, and gains nothing from a wider tile.
            plan = Plan(
                each, *cell, *tile._replace(cell_n=tile.cell_n if backward else 8 * tile.warps), k, slices
            )
            # Two programs on one SM are slower than one, while other SMs are idle.
            is_crowded = plan.count_chains(problem) * plan.count_tiles(problem)[0] > gpu.sms
            yield replace(plan, programs=2) if is_crowded and tile.warps == 4 else plan
    if not (named or problem.projection) and problem.units <= RESIDENT_UNITS[-1]:
        units = next(each for each in RESIDENT_UNITS if each >= problem.units)
        yield Plan(IEEE, *cell, 1, units, units, min(units**2 // 1024, RESIDENT_WARPS), units)
