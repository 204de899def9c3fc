"""A matmul reduced to numbers: sizes, strides and alignment."""

from itertools import zip_longest
from math import gcd, prod
from typing import NamedTuple

MAX_DIMENSION = 2**31 - 2**12
"""Rows, columns and places along K are 32-bit indices, with room for a last block that overhangs."""

VECTOR = 4
"""Float32 values in the widest load."""

SECTOR = 8
"""Float32 values in the least that memory delivers."""


class Operand(NamedTuple):
    """An operand as rows that run along K, with strides in elements."""

    rows: int
    row_stride: int
    k_stride: int
    batch_strides: tuple[int, ...]
    aligned: bool
    """Whether it starts a whole number of vectors into its storage."""

    @property
    def across(self) -> bool:
        """Whether neighbours in memory belong to different rows."""
        return self.row_stride == 1 and self.k_stride != 1


class Problem(NamedTuple):
    batch: tuple[int, ...]
    k: int
    a: Operand
    b: Operand

    @property
    def matrices(self) -> int:
        return prod(self.batch)

    @property
    def results(self) -> int:
        return self.matrices * self.a.rows * self.b.rows

    @property
    def flops(self) -> int:
        return 2 * self.results * self.k

    @property
    def longest(self) -> int:
        return max(self.matrices, self.a.rows, self.b.rows, self.k)

    def own_batch(self, operand: Operand) -> tuple[int, ...]:
        """The batch's sizes, with 1 where the operand is broadcast."""
        return tuple(
            size if stride else 1 for size, stride in zip(self.batch, operand.batch_strides, strict=True)
        )

    def vectorised(self, operand: Operand) -> bool:
        """Whether the operand can be read a vector at a time."""
        if operand.across:
            counts = (operand.rows, operand.k_stride)
        else:
            counts = (self.k, operand.row_stride) if operand.k_stride == 1 else (1, 1)
        return operand.aligned and gcd(VECTOR, *counts, *operand.batch_strides) == VECTOR

    def describable(self, operand: Operand) -> bool:
        """Whether the copy engine can read the operand as it lies, by a descriptor of three dimensions."""
        length, stride = (operand.rows, operand.k_stride) if operand.across else (self.k, operand.row_stride)
        return len(self.batch) == 1 and self.vectorised(operand) and stride >= length

    @property
    def interleaved(self) -> tuple[int, ...]:
        """Which operands, 0 for A and 1 for B, have the batch and no other dimension contiguous."""
        return tuple(
            side
            for side, x in enumerate((self.a, self.b))
            if x.batch_strides == (1,) and self.matrices >= SECTOR and 1 not in (x.row_stride, x.k_stride)
        )

    def gathered(self, sides: tuple[int, ...]) -> "Problem":
        """With these operands copied into rows that run along K."""
        a, b = (
            Operand(x.rows, self.k, 1, (x.rows * self.k,), True) if side in sides else x
            for side, x in enumerate((self.a, self.b))
        )
        return self._replace(a=a, b=b)

    def elements(self, operand: Operand) -> int:
        return prod(self.own_batch(operand)) * operand.rows * self.k


class Epilogue(NamedTuple):
    """What is done to the product on its way out: alpha * product + beta * bias."""

    bias_strides: tuple[int, ...] | None = None
    """From matrix to matrix, row to row and column to column of the problem. None for no bias."""
    bias_aligned: bool = False
    scaled: bool = False
    """Whether alpha or beta is other than 1."""


class Layout(NamedTuple):
    """All that a plan needs of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_batch(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    """The sizes to which these broadcast, or None."""
    pairs = list(zip_longest(reversed(a), reversed(b), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def describe(a: Layout, b: Layout) -> Problem:
    """The problem a @ b, with as few batch dimensions as its strides allow without a copy."""
    if len(a.shape) == 1:
        a = Layout((1, *a.shape), (0, *a.strides), a.aligned)
    if len(b.shape) == 1:
        b = Layout((*b.shape, 1), (*b.strides, 0), b.aligned)
    sizes = broadcast_batch(a.shape[:-2], b.shape[:-2]) or ()
    axes: list[tuple[int, int, int]] = []
    for size, a_stride, b_stride in zip(
        sizes, _batch_strides(a, sizes), _batch_strides(b, sizes), strict=True
    ):
        if axes and axes[-1][1:] == (a_stride * size, b_stride * size):
            axes[-1] = (axes[-1][0] * size, a_stride, b_stride)
        elif size != 1:
            axes.append((size, a_stride, b_stride))

    (m, k), n = a.shape[-2:], b.shape[-1]
    row_stride = a.strides[-2]
    # Matrices of A that follow on from each other and meet the same B are one tall matrix.
    if (
        axes
        and axes[-1][2] == 0
        and (m == 1 or axes[-1][1] == m * row_stride)
        and m * axes[-1][0] <= MAX_DIMENSION
    ):
        size, a_stride, _ = axes.pop()
        m, row_stride = m * size, a_stride if m == 1 else row_stride

    batch, a_strides, b_strides = zip(*axes or [(1, 0, 0)], strict=True)
    return Problem(
        batch,
        k,
        Operand(m, row_stride, a.strides[-1], a_strides, a.aligned),
        Operand(n, b.strides[-1], b.strides[-2], b_strides, b.aligned),
    )


def _batch_strides(layout: Layout, sizes: tuple[int, ...]) -> tuple[int, ...]:
    own = (
        stride if size != 1 else 0 for size, stride in zip(layout.shape[:-2], layout.strides, strict=False)
    )
    return (0,) * (len(sizes) + 2 - len(layout.shape)) + tuple(own)
