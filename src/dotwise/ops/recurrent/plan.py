"""The plans of a recurrent layer's kernel: its tiles, and the slices of each step's sums."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from dotwise.hardware import Target
from dotwise.numerics.schemes import IEEE, Scheme
from dotwise.ops.gemm.plan import SHORT_K
from dotwise.ops.recurrent.problem import Problem
from dotwise.runtime.shapes import round_up
from dotwise.split.plan import split_kernel

TILES = {True: [(16, 64), (32, 64), (64, 64), (64, 128)], False: [(16, 32), (32, 64)]}
"""The sequences and columns of a product's tile, on the tensor cores and by FMA."""
FMA_DEPTH = 32
SLICES = (1, 2, 4, 8)
WEIGHTS = ("weight", "projection")
"""The names of the buffers that hold the weight of each product in a step."""
COUNTER_PITCH = 32
"""The tickets, and the finished tiles of each chain, are each counted in a cache line of their own."""


@dataclass(frozen=True)
class Plan:
    """All of it is compiled into the kernel."""

    scheme: Scheme
    gates: int
    relu: bool
    projected: bool
    backward: bool
    m: int
    n: int
    k: int
    slices: int
    """Into how many parts a product's K is cut, at most."""
    cell_m: int = 16
    cell_n: int = 32
    warps: int = 4
    stages: int = 3
    resident: int = 2

    def __str__(self) -> str:
        slices = f", K in {self.slices} slices" if self.slices > 1 else ""
        return f"all steps in one launch, {self.m}x{self.n} tiles{slices}"

    @property
    def name(self) -> str:
        """The kernel's name in routes and warnings."""
        return f"dotwise_recurrent[{self.scheme.name}, {self.m}x{self.n}]"

    @property
    def kernels(self) -> frozenset[str]:
        return frozenset([self.name, *[split_kernel(self.scheme)] * bool(self.scheme.pieces)])

    @property
    def cache_key(self) -> str:
        """All that the kernel reads of this plan, as its key in Triton's cache."""
        return repr((self, self.scheme.cache_key))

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
        return problem.directions * ceil(problem.batch / self.m)

    def count_counters(self, problem: Problem) -> int:
        return (1 + self.count_chains(problem)) * COUNTER_PITCH

    def sums(self, problem: Problem) -> dict[str, tuple[int, ...]]:
        """Return the name and the shape of each product's partial sums."""
        products = zip(WEIGHTS, problem.products(self.backward), strict=False)
        return {f"{x} sums": (self.slices, problem.directions, problem.batch, n) for x, (n, _) in products}


def make_plans(
    problem: Problem, backward: bool, scheme: Scheme, target: Target, named: bool
) -> Iterator[Plan]:
    """List a pass's plans. A level takes FMA for short sums, where pieces would err more."""
    assert target.unit is not None
    cell = problem.gates, problem.cell == "rnn_relu", problem.projection > 0, backward
    shortest = min(k for _, k in problem.products(backward))
    for each in [scheme] * (named or shortest >= SHORT_K) + [IEEE] * (not named):
        depth = target.unit.block_depth(each) if each.pieces else FMA_DEPTH
        for m, n in TILES[each.pieces > 0]:
            yield from (Plan(each, *cell, m, n, depth, x) for x in SLICES if x == 1 or x * depth <= shortest)
