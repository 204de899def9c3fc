"""The records that are compiled into the kernels. Nothing here imports Triton.

A main kernel holds a tile of one operand in pieces, and streams blocks of the others past it. A faint value
is one whose pieces lose bits.
"""

from dataclasses import dataclass

from dotwise.numerics.attention import guard_share
from dotwise.numerics.schemes import Scheme

GROUP_ROWS = 64
"""The rows of a tile that one warpgroup takes."""
REGISTERS = 512
"""A Hopper SM has this many registers for each thread of a warpgroup, to share among all warpgroups."""


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class _Compiled:
    """The base of a record that a kernel takes as a constexpr."""

    @property
    def cache_key(self) -> str:
        """The key under which Triton caches a compiled kernel. It covers all that a kernel reads here."""
        return repr(self)


@dataclass(frozen=True)
class Channels(_Compiled):
    """A head's channels as a kernel holds them: in chunks of one width, of which the last may end in
    zeros."""

    size: int
    width: int

    @property
    def chunks(self) -> int:
        return -(-self.size // self.width)

    @property
    def padded(self) -> int:
        return self.chunks * self.width

    @property
    def whole(self) -> int:
        """The width of a single chunk that would hold all channels."""
        return max(_power_of_two(self.size), 16)


@dataclass(frozen=True)
class Form(_Compiled):
    """The options that are compiled into every kernel of a call."""

    scheme: Scheme
    keys: Channels
    values: Channels
    boolean: bool
    """Whether there is a boolean mask."""
    biased: bool
    """Whether a float mask is added to the scores."""
    mask_adjacent: bool
    """Whether the mask has a stride of 1 along the keys."""
    dropout: bool
    descriptors: bool
    """Whether pieces are loaded by TMA."""
    pdl: bool
    """Whether kernels use programmatic dependent launch, and so may start while the one before ends."""

    @property
    def share(self) -> float:
        """The share of a result's magnitude that faint values may cost it before the guard recomputes it."""
        return guard_share(self.scheme)

    @property
    def cache_key(self) -> str:
        return repr((self, self.scheme.cache_key, self.scheme.order, self.share))


@dataclass(frozen=True)
class Wanted(_Compiled):
    """The gradients that one launch of the dK and dV kernel computes."""

    keys: bool
    values: bool
    bias: bool


@dataclass(frozen=True)
class Tile(_Compiled):
    """The tile of a main kernel, and how its registers and shared memory are used."""

    rows: int
    """The number of tokens that a program holds."""
    block: int
    """The number of tokens that it streams past those at a time."""
    stages: int
    warps: int = 4
    """The warps of a portable kernel."""
    in_registers: int = 0
    """How many pieces of the held operands a warp-specialised kernel keeps in registers."""
    prefetch_mask: bool = False
    """Whether the warp-specialised dQ kernel loads each block of a mask one iteration early."""

    @property
    def groups(self) -> int:
        """The number of consumer warpgroups."""
        return self.rows // GROUP_ROWS

    @property
    def registers(self) -> int:
        """Each thread's registers as a warp-specialised kernel starts. The producer counts as a warpgroup."""
        return REGISTERS // (self.groups + 1) // 8 * 8

    @property
    def producer_registers(self) -> int:
        return 40 if self.groups < 3 else 32

    @property
    def consumer_registers(self) -> int:
        return (self.registers * (self.groups + 1) - self.producer_registers) // self.groups // 8 * 8

    def __str__(self) -> str:
        return f"{self.rows}x{self.block}"
