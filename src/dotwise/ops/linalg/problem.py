"""A factorisation or a solve reduced to numbers."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from dotwise.ops.linalg.kind import Kind


class Problem(NamedTuple):
    """A call's sizes and options. A solve from the right is seen as its transpose, from the left."""

    kind: "Kind"
    matrices: int
    rows: int
    columns: int
    """The matrix's columns, or for a solve with a square matrix the number of right-hand sides."""
    upper: bool = False
    """Whether the upper triangle of the matrix, or of its factor, counts."""
    unit: bool = False
    """Whether a triangle's diagonal is taken to hold ones."""
    transposed: bool = False
    """Whether a solve is with the matrix's transpose."""
    vectors: bool = True
    """Whether the orthogonal factors of a QR or an SVD are wanted."""
    full: bool = False
    """Whether those factors are square."""
    sides: int = 0
    """The right-hand sides of a least-squares problem."""

    @property
    def order(self) -> int:
        """Return the length of the diagonal."""
        return self.rows if self.kind.solves else min(self.rows, self.columns)

    @property
    def length(self) -> int:
        """Return the matrix's longer side."""
        return max(self.rows, self.columns)

    @property
    def flops(self) -> float:
        return self.matrices * self.kind.flops(self)


class Matrices(NamedTuple):
    """The layout that a kernel needs of a batch of blocks."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool
