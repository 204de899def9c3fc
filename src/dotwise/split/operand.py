"""An operand as the split sees it, reduced to numbers.

An operand is read `across` if neighbours in memory belong to different rows.
"""

from itertools import repeat
from operator import mod
from typing import NamedTuple

VECTOR_FLOATS, NARROW_VECTOR = 4, 8
"""The numbers of float32 and of 16-bit values in the widest load."""

SECTOR_FLOATS = 8
"""The number of float32 values in a memory sector, which is the least that memory delivers."""


class Operand(NamedTuple):
    """A batch of matrices whose rows run along K, with strides in elements."""

    rows: int
    row_stride: int
    k_stride: int
    batch_strides: tuple[int, ...]
    aligned: bool
    """Whether its address is a multiple of 16 bytes."""
    element: str = "fp32"
    """Triton's name for the type of its values: "fp32", "bf16" or "fp16"."""

    @property
    def itemsize(self) -> int:
        return 4 if self.element == "fp32" else 2

    @property
    def is_narrow(self) -> bool:
        """Whether its values have 16 bits, so that all but the faintest fit one piece."""
        return self.element != "fp32"

    @property
    def vector(self) -> int:
        """The number of its values in the widest load."""
        return VECTOR_FLOATS if self.element == "fp32" else NARROW_VECTOR

    @property
    def across(self) -> bool:
        """Whether neighbours in memory belong to different rows."""
        return self.row_stride == 1 and self.k_stride != 1

    @property
    def step(self) -> int:
        """How many values memory delivers for each that is wanted."""
        return max(min(self.row_stride, self.k_stride, SECTOR_FLOATS), 1)

    def own_batch(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """Return the batch's sizes, with 1 where the operand is broadcast."""
        return tuple(size if stride else 1 for size, stride in zip(batch, self.batch_strides, strict=True))

    def vectorised(self, k: int) -> bool:
        """Return whether the operand can be read 16 bytes at a time."""
        rows, down, along, batch, aligned, _ = self
        if not aligned or (along != 1 and down != 1):
            return False
        counts = (k, down, *batch) if along == 1 else (rows, along, *batch)
        return not any(map(mod, counts, repeat(self.vector)))

    def describable(self, k: int) -> bool:
        """Return whether TMA can read the operand as it lies, by a descriptor of three dimensions."""
        length, stride = (self.rows, self.k_stride) if self.across else (k, self.row_stride)
        return len(self.batch_strides) == 1 and self.vectorised(k) and stride >= length
