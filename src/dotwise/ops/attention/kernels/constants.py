"""The records that are compiled into the kernels. Nothing here imports Triton."""

from dataclasses import dataclass

from dotwise.numerics.attention import guard_share
from dotwise.numerics.schemes import Scheme

GROUP_ROWS = 64
REGISTERS = 512
"""On Hopper, a processor has these for each thread of a group of four warps, to share among all groups."""


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class _Compiled:
    @property
    def cache_key(self) -> str:
        """What Triton files a compiled kernel under: all that a kernel reads here."""
        return repr(self)


@dataclass(frozen=True)
class Channels(_Compiled):
    """A head's channels as a kernel holds them: in chunks, of which the last may end in zeros."""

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
        """The width of a single chunk that would hold them all."""
        return max(_power_of_two(self.size), 16)


@dataclass(frozen=True)
class Form(_Compiled):
    """What is compiled into every kernel of a call."""

    scheme: Scheme
    keys: Channels
    values: Channels
    boolean: bool
    biased: bool
    mask_adjacent: bool
    dropout: bool
    descriptors: bool
    early: bool
    """Whether a kernel may start while the one before it ends."""

    @property
    def share(self) -> float:
        return guard_share(self.scheme)

    @property
    def cache_key(self) -> str:
        return repr((self, self.scheme.cache_key, self.scheme.order, self.share))


@dataclass(frozen=True)
class Wanted(_Compiled):
    """The gradients that one launch of the keys' kernel gives."""

    keys: bool
    values: bool
    bias: bool


@dataclass(frozen=True)
class Tile(_Compiled):
    rows: int
    """Tokens that a program holds."""
    block: int
    """Tokens that it streams past them at a time."""
    stages: int
    warps: int = 4
    """Of a portable kernel."""
    in_registers: int = 0
    """In a warp-specialised one, how many pieces of the held operands stay out of shared memory."""
    ahead: bool = False
    """And whether that of the queries' gradient loads each block of a mask one turn early."""

    @property
    def groups(self) -> int:
        return self.rows // GROUP_ROWS

    @property
    def registers(self) -> int:
        """For each thread as a warp-specialised program starts. The fetching warp counts as a group."""
        return REGISTERS // (self.groups + 1) // 8 * 8

    @property
    def fetcher_registers(self) -> int:
        return 40 if self.groups < 3 else 32

    @property
    def group_registers(self) -> int:
        return (self.registers * (self.groups + 1) - self.fetcher_registers) // self.groups // 8 * 8

    def __str__(self) -> str:
        return f"{self.rows}x{self.block}"
