"""Which kernels run a call of attention, and with which tiles. Rules on numbers alone."""

from dataclasses import dataclass
from itertools import starmap

from dotwise.hardware import Target
from dotwise.numerics.attention import FUSED, guard_share
from dotwise.numerics.schemes import Scheme
from dotwise.ops.attention.problem import Problem

LARGEST_HEAD = 256
LEAST_CHUNK = 32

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
    """And whether it has the registers to load each block of a mask one turn early."""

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


@dataclass(frozen=True)
class Plan:
    scheme: Scheme
    keys: Channels
    values: Channels
    forward: Tile
    of_queries: Tile
    of_keys: Tile
    of_values: Tile | None = None
    """Where registers cannot hold both sums, the values' gradient gets a launch of its own."""
    descriptors: bool = False
    warp_specialised: bool = False

    @property
    def redo_rows(self) -> int:
        return 32 if max(self.keys.whole, self.values.whole) <= 64 else 16

    def kernel(self, name: str, tile: Tile | None = None) -> str:
        """As routes and warnings know it."""
        kind = "_specialised" if tile and self.warp_specialised else ""
        tiles = f", {tile} tiles" if tile else ""
        return f"dotwise_attention_{name}{kind} ({self.scheme.name}, heads of {self.keys.size}{tiles})"

    def tiles(self, backward: bool) -> list[tuple[str, Tile]]:
        """Of the main kernels, by their names."""
        if not backward:
            return [("forward", self.forward)]
        return [("queries", self.of_queries), *(("keys", x) for x in (self.of_keys, self.of_values) if x)]

    def kernels(self, backward: bool) -> frozenset[str]:
        return frozenset(starmap(self.kernel, (*self.tiles(backward), ("split",), ("redo",))))

    def form(self, problem: Problem, mask_adjacent: bool) -> Form:
        masks = problem.mask == "boolean", problem.mask == "bias", mask_adjacent
        options = problem.dropout > 0, self.descriptors, self.warp_specialised
        return Form(FUSED[self.scheme.name], self.keys, self.values, *masks, *options)


def in_chunks(size: int, widest: int) -> Channels:
    """The fewest chunks that waste least."""
    whole = Channels(size, 16).whole
    choices = [Channels(size, min(width, widest)) for width in (whole, max(whole // 4, min(whole, LEAST_CHUNK)))]
    return min(choices, key=lambda each: each.padded)


def make_plan(problem: Problem, scheme: Scheme, target: Target) -> Plan:
    keys, values = in_chunks(problem.key_size, 128), in_chunks(problem.value_size, 128)
    tile = Tile(64, 64, 2)
    return Plan(scheme, keys, values, tile, tile, tile, None, target.descriptors)
