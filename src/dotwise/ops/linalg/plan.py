"""The plan of a problem's blocks, and of the kernels that take them. Its rules work on numbers alone.

A matrix is factorised in panels of columns. An update subtracts a panel's product from the rest, on the
kernels of `ops.gemm`. A problem's `order` is the length of its matrices' diagonal.
"""

from dataclasses import dataclass

from dotwise.hardware import Target
from dotwise.numerics.schemes import Scheme
from dotwise.ops.gemm import plan as gemm
from dotwise.ops.linalg.problem import Problem

LEAST_BLOCK = 128
"""Blocks are multiples of the product's tile, so each starts on 16 bytes, whatever the matrix's size."""
SWAPS_PER_LAUNCH = 1024
"""The most row swaps in one launch. A program holds all the rows that move."""
SUBSTITUTION_BLOCK = 32
"""Columns that a program of the substitution takes, and rows that it solves at a time."""
MOST_PANEL_VALUES = 2**14
"""The most float64 values of a panel that one program of the QR kernel holds in its registers."""
MANY_COLUMNS = 8192
"""The number of columns from which a product of depth 256 is worth its launches, and leaves are half as
tall."""
MOST_LOOPED_MATRICES = 4
"""The most matrices for which PyTorch's Cholesky is quicker one by one than as a batch."""
SM_SHARE_FOR_PANEL = 0.3
"""The share of the SMs that products leave to an LU panel which is factorised meanwhile."""

COPY_KERNEL, KEEP_KERNEL = "dotwise_copy", "dotwise_keep"
SUBSTITUTE_KERNEL, TRACE_KERNEL, SWAP_KERNEL = "dotwise_substitute", "dotwise_trace", "dotwise_swap"
REFLECT_KERNEL, INNER_KERNEL = "dotwise_reflect", "dotwise_inner"


@dataclass(frozen=True)
class Plan:
    """The method of a factorisation or solve, and the sizes of its blocks."""

    scheme: Scheme
    method: str
    """How it works, in words."""
    leaf: int = 0
    """A kernel solves a triangle of up to this many rows, or factorises this many columns of a QR."""
    panel: int = 0
    """A factorisation takes this many columns at a time."""
    tail: int = 0
    """A factorisation takes its last columns all at once, when no more than this many are left."""
    products: tuple[gemm.Plan, ...] = ()
    """The plans of a plain update and of a symmetric one. There are none where PyTorch does those."""
    own_kernels: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return self.method

    @property
    def kernels(self) -> frozenset[str]:
        """Return the names of all the kernels that the plan may launch."""
        return self.own_kernels.union(*(each.kernels for each in self.products))

    def edges(self, order: int) -> list[int]:
        """Return where the panels begin, and where the last ends."""
        return [*range(0, max(order - self.tail, 0) + self.panel, self.panel), order]


def share_of(problem: Problem, share: int, most: int) -> int:
    """Return the largest power of two within that share of the matrix's order, from a block up to `most`.

    Wide panels make deep products, and leave more of the work to the panel itself.
    """
    return min(max(1 << (problem.order // share).bit_length() >> 1, LEAST_BLOCK), most)


def blocked_plan(problem: Problem, scheme: Scheme, target: Target | None, panel: int, tail: int) -> Plan:
    """Return the plan of an algorithm by panels of the given width, whose updates are our products."""
    # Only large tiles have the guard in a launch of its own, as a product in place needs.
    products = [
        gemm.with_recompute(gemm.make_plan(gemm.Split.BEFOREHAND, scheme, target, mirrored=x), target)
        for x in (False, True)
        if target
    ]
    columns = problem.matrices * (problem.columns if problem.kind.solves else problem.order // 2)
    leaf = share_of(problem, 4, 256 if columns >= MANY_COLUMNS else 512)
    method = f"panels of {panel} columns, and substitution up to {leaf} rows"
    own = frozenset((COPY_KERNEL, KEEP_KERNEL, SUBSTITUTE_KERNEL, TRACE_KERNEL, SWAP_KERNEL))
    return Plan(scheme, method, leaf, panel, tail, tuple(products), own)
