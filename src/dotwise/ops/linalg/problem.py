"""A factorisation or a solve reduced to numbers."""

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """A kind of factorisation or solve. Each value is what the report calls it."""

    CHOLESKY = "Cholesky"
    LU = "LU"
    TRIANGULAR = "triangular solve"
    CHOLESKY_SOLVE = "Cholesky solve"
    LU_SOLVE = "LU solve"
    CHOLESKY_INVERSE = "Cholesky inverse"

    @property
    def solves(self) -> bool:
        return self in (Kind.TRIANGULAR, Kind.CHOLESKY_SOLVE, Kind.LU_SOLVE)


class Sweep(NamedTuple):
    """One triangular solve with the matrix that was given, from the left."""

    transposed: bool
    upper: bool
    """Whether the upper triangle counts, after any transposition."""
    unit: bool = False


class Problem(NamedTuple):
    """A call's sizes and options. A solve from the right is seen as its transpose, from the left."""

    kind: Kind
    matrices: int
    rows: int
    columns: int
    """The result's columns. For a solve, that is the number of right-hand sides."""
    upper: bool = False
    unit: bool = False
    transposed: bool = False
    """Whether a solve is with the matrix's transpose."""

    @property
    def order(self) -> int:
        """Return the length of the diagonal, and of the longest sum."""
        return self.rows if self.kind.solves else min(self.rows, self.columns)

    @property
    def sweeps(self) -> tuple[Sweep, ...]:
        """Return the triangular solves, in the order that a solve makes them.

        An inverse solves with the identity.
        """
        if self.kind is Kind.TRIANGULAR:
            return (Sweep(self.transposed, self.upper != self.transposed, self.unit),)
        if self.kind is Kind.LU_SOLVE:
            return Sweep(self.transposed, False, not self.transposed), Sweep(
                self.transposed, True, self.transposed
            )
        return Sweep(self.upper, False), Sweep(not self.upper, True)

    @property
    def flops(self) -> float:
        n = self.order
        if self.kind.solves:
            return self.matrices * len(self.sweeps) * n * n * self.columns
        if self.kind is Kind.LU:
            return self.matrices * n * n * (max(self.rows, self.columns) - n / 3)
        return self.matrices * n**3 * (1 if self.kind is Kind.CHOLESKY else 2) / 3


class Matrices(NamedTuple):
    """The layout that a kernel needs of a batch of blocks."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool
