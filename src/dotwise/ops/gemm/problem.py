"""A matmul reduced to numbers: sizes, strides and alignment.

A `Strided` is a tensor's shape, strides and alignment. A sector is the eight float32 values that memory
delivers at the least. An `Operand` has its rows, their stride, its stride along K, its batch's strides and
its alignment.
"""

from math import prod
from typing import TYPE_CHECKING, NamedTuple

from dotwise.runtime.shapes import Strided, broadcast_batch
from dotwise.split.operand import SECTOR_FLOATS, Operand

if TYPE_CHECKING:
    # The processes that compile kernels import this module, and PyTorch would take them seconds.
    from torch import Tensor

MAX_DIMENSION = 2**31 - 2**12
"""Rows, columns and places along K are 32-bit indices, with room for a last block that overhangs."""


class Problem(NamedTuple):
    """A batch of products. B is seen as A is, as rows that run along K, so its rows are its columns."""

    batch: tuple[int, ...]
    k: int
    a: Operand
    b: Operand
    grouped: str = ""
    """For a grouped product, the size that its matrices share out between them: "m", "n" or "k"."""

    @property
    def shares_result(self) -> bool:
        """Whether the matrices are groups that fill rows or columns of one result."""
        return self.grouped in ("m", "n")

    @property
    def shared_size(self) -> int:
        """The size that a grouped product's matrices share out."""
        return {"m": self.a.rows, "n": self.b.rows, "k": self.k}[self.grouped]

    @property
    def grouped_shape(self) -> tuple[int, ...]:
        """The shape of a grouped product's result."""
        return (*(() if self.shares_result else self.batch), self.a.rows, self.b.rows)

    @property
    def matrices(self) -> int:
        return prod(self.batch)

    @property
    def results(self) -> int:
        return (1 if self.shares_result else self.matrices) * self.a.rows * self.b.rows

    @property
    def flops(self) -> int:
        return 2 * (1 if self.grouped else prod(self.batch)) * self.a.rows * self.b.rows * self.k

    @property
    def longest(self) -> int:
        return max(self.matrices, self.a.rows, self.b.rows, self.k)

    @property
    def interleaved(self) -> tuple[int, ...]:
        """The operands, 0 for A and 1 for B, in which the batch and no other dimension is contiguous."""
        return tuple(
            side
            for side, x in enumerate((self.a, self.b))
            if x.batch_strides == (1,)
            and self.matrices >= SECTOR_FLOATS
            and 1 not in (x.row_stride, x.k_stride)
        )

    def gathered(self, sides: tuple[int, ...]) -> "Problem":
        """Return the problem with these operands copied into rows that run along K."""
        if not sides:
            return self
        a, b = (
            Operand(x.rows, self.k, k_stride=1, batch_strides=(x.rows * self.k,), aligned=True)
            if side in sides
            else x
            for side, x in enumerate((self.a, self.b))
        )
        return self._replace(a=a, b=b)

    def rows(self, operand: Operand) -> int:
        """Return an operand's rows over the whole batch. A matrix that is broadcast counts once."""
        return prod(operand.own_batch(self.batch)) * operand.rows

    def elements(self, operand: Operand) -> int:
        return self.rows(operand) * self.k

    @property
    def narrow_elements(self) -> int:
        """The number of 16-bit values, of which PyTorch would first make float32 copies."""
        return sum(self.elements(x) for x in (self.a, self.b) if x.is_narrow)

    def with_elements(self, a: str, b: str) -> "Problem":
        """Return the problem with operands of these types, by Triton's names."""
        return self._replace(a=self.a._replace(element=a), b=self.b._replace(element=b))


class Addition(NamedTuple):
    """The rest of alpha * a @ b + beta * bias. Alpha is not zero, and the bias broadcasts to the result."""

    bias: "Tensor | None" = None
    alpha: float = 1.0
    beta: float = 1.0


NO_ADDITION = Addition()


class Epilogue(NamedTuple):
    """An `Addition` as the kernels are compiled for it."""

    bias_strides: tuple[int, ...] | None = None
    """The bias's strides along the problem's matrices, rows and columns, or None if there is no bias."""
    bias_aligned: bool = False
    scaled: bool = False
    """Whether alpha or beta is other than 1."""


def describe(a: Strided, b: Strided) -> Problem:
    """Return the problem a @ b, with as few batch dimensions as its strides allow without a copy."""
    if len(a.shape) == len(b.shape) == 2:
        # Most products are of this kind, and the general steps would take five times as long.
        (m, k), (_, n) = a.shape, b.shape
        first = Operand(m, a.strides[0], a.strides[1], (0,), a.aligned)
        return Problem((1,), k, first, Operand(n, b.strides[1], b.strides[0], (0,), b.aligned))
    if len(a.shape) == 1:
        a = Strided((1, *a.shape), (0, *a.strides), a.aligned)
    if len(b.shape) == 1:
        b = Strided((*b.shape, 1), (*b.strides, 0), b.aligned)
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


def _batch_strides(layout: Strided, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Return an operand's strides along the broadcast batch, with 0 where it is repeated."""
    own = (
        stride if size != 1 else 0 for size, stride in zip(layout.shape[:-2], layout.strides, strict=False)
    )
    return (0,) * (len(sizes) + 2 - len(layout.shape)) + tuple(own)
