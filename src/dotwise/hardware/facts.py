"""The records that describe a GPU architecture. Types are named as in Triton, and "tf32" is one of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from dotwise.numerics.schemes import Rounding, Scheme
from dotwise.numerics.units import Evidence, Unit

Version = tuple[int, int]
"""A major and a minor version of Triton."""

FLOAT8 = ("fp8e4nv", "fp8e5", "fp8e4b8", "fp8e5b16", "fp8e4b15")
BITS_OF_TYPE = {"fp64": 64, "fp32": 32, "tf32": 32, "fp16": 16, "bf16": 16, "int8": 8} | dict.fromkeys(
    FLOAT8, 8
)
"""Bits in memory of each type that a dot takes."""


class Shape(NamedTuple):
    """The sizes of a dot or of a matrix instruction: m by k times k by n."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


class Dot(NamedTuple):
    """The sizes of one dot in a kernel."""

    m: int
    n: int
    k: int
    batch: int | None = None
    warps: int = 4

    @property
    def shape(self) -> Shape:
        return Shape(self.m, self.n, self.k)

    def at_least(self, least: Shape) -> "Dot":
        """Return the dot with each size padded up to that shape's."""
        return self._replace(m=max(self.m, least.m), n=max(self.n, least.n), k=max(self.k, least.k))


@dataclass(frozen=True)
class Rates:
    """The sustained rates of one SM, in FLOP/s and bytes/s."""

    fp32: float
    tf32: float
    fp16: float
    memory: float
    evidence: Evidence
    sms: int
    """The number of SMs of the card that the rates are from, which stands for the target in a prediction."""


class Speedups(NamedTuple):
    """How many times as fast as the vector units' FMA the matrix instructions are, by the data sheet."""

    tf32: float = 8
    bf16: float = 16
    fp32: float = 2


@dataclass(frozen=True)
class Family:
    """A kind of matrix instruction."""

    name: str
    operands: tuple[str, str]
    """The places from which it reads A and B, such as registers or shared memory."""
    warps: int = 1
    """The warps that carry out one instruction together."""
    all_or_none: bool = False
    """Whether one dot that cannot use it keeps all the dots of its kernel from it."""
    chains_since: Version = (0, 0)
    """An older Triton miscompiles a loop in which two of these follow each other through one accumulator."""
    lean_since: Version = (0, 0)
    """An older Triton gives each dot of a chain its own tensor memory, which a long chain overflows."""


@dataclass(frozen=True)
class Instruction:
    """A matrix instruction, and the dots that Triton gives to it."""

    family: Family
    name: str
    """The instruction's name in the assembly. A capital N stands for a size that grows with the tile."""
    type: str
    shape: Shape
    """The instruction's shape, or the least if it has several."""
    tiles: tuple[Shape, ...]
    """The tiles of which a dot must be at least as large as one. There are none if Triton never uses it."""
    narrow: bool = False
    """Whether it is only for tiles with M or N under 16."""
    widens: tuple[str, ...] = ()
    """Narrower types that Triton converts for it."""
    warps: tuple[int, ...] | None = None
    """The numbers of warps with which it is used, or None for all. With a limit, it takes no batched dot."""
    since: Version = (0, 0)
    before: Version = (99, 0)


@dataclass(frozen=True)
class Smallest:
    """The least tile that `tl.dot` accepts for operands of one width."""

    bits: int
    shape: Shape
    since: Version = (0, 0)


@dataclass(frozen=True)
class Fault:
    """Tiles that `tl.dot` accepts, and then crashes on or gets wrong."""

    types: tuple[str, ...]
    hits: Callable[[Dot], bool]
    sound: Shape
    """The least tile to which padding avoids the fault."""
    since: Version = (0, 0)
    before: Version = (99, 0)


@dataclass(frozen=True)
class BlockLoad:
    """Intel's 2D block load of what one instruction takes of an operand. It moves integers."""

    operand: Literal["A", "B"]
    transposed: bool
    """Whether the operand lies in memory column by column."""
    bits: int
    """The width of the operand's type."""
    element_bits: int
    rows: int
    columns: int
    vnni: bool = False
    """Whether neighbours along K are packed into 32 bits on the way."""


@dataclass(frozen=True)
class Target:
    """One GPU architecture."""

    name: str
    cards: str = ""
    checked: Literal["run", "compiled", "source", "unknown"] = "unknown"
    """Whether the entry is held against the hardware, against Triton's assembly, or only read from source."""
    run_on: tuple[Version, ...] = ()
    """The versions of Triton on which the GPU tests have passed. On any other, kernels check themselves."""

    instructions: tuple[Instruction, ...] = ()
    """The matrix instructions, in Triton's order of preference."""
    smallest: tuple[Smallest, ...] = ()
    faults: tuple[Fault, ...] = ()
    precisions: tuple[str, ...] = ("ieee",)
    """The values of `input_precision` that `tl.dot` accepts."""
    splits: bool = True
    """Whether Triton carries out the split precisions that it accepts, and does not just multiply in
    float32."""
    float8: tuple[str, ...] = ()
    """The 8-bit floats that Triton accepts."""
    int8: bool = True
    """Whether Triton can compile a dot of int8."""
    tf32_rounding: Rounding = "truncate"
    """The rounding that the float32 operands of a "tf32" dot get."""
    has_tf32: bool = False
    """Whether PyTorch counts it as having TF32: its float32 products are much faster if less precise."""
    block_loads: tuple[BlockLoad, ...] = ()
    speedups: Speedups = Speedups()  # noqa: RUF009
    lanes: int = 32
    """The threads of a warp."""

    unit: Unit | None = None
    """The model of its tensor cores, or None where Triton reaches none or nothing bounds their error."""
    vendor_only_unit: Unit | None = None
    """The model of tensor cores that the vendor's libraries use, and Triton does not."""
    shared_memory: int = 64 * 1024
    """The bytes of shared memory that one program may use."""
    registers: int = 255
    """The registers that one thread may use."""
    descriptors: bool = False
    """Whether tiles load through tensor descriptors."""
    has_wgmma: bool = False
    """Whether it has the asynchronous products that the warp-specialised kernels are written for."""
    rates: Rates | None = None
    """The card's rates, which are given only where splitting pays. A level takes our kernels nowhere else."""

    @property
    def modelled_unit(self) -> Unit | None:
        """Return the model of its tensor cores, if that is known to the last bit."""
        unit = self.unit or self.vendor_only_unit
        return unit if unit and unit.evidence != "unknown" else None

    def runs(self, scheme: Scheme) -> bool:
        """Whether the host's kernels run the scheme within its bound."""
        return not scheme.pieces or (self.unit is not None and scheme.format in self.unit.formats)

    def multiplies(self, type: str) -> bool:
        """Whether Triton reaches a matrix instruction for that type."""
        return any(each.type == type and each.tiles for each in self.instructions)

    @property
    def all_or_none(self) -> bool:
        """Whether one dot that misses the tensor cores keeps its whole kernel from them."""
        return any(each.family.all_or_none and each.tiles for each in self.instructions)

    def fits_long_chains(self, triton: Version) -> bool:
        """Return whether that Triton fits a chain of six dots into the card's tensor memory, if it has
        any."""
        return all(each.family.lean_since <= triton for each in self.instructions)

    def smallest_tile(self, type: str, triton: Version) -> Shape:
        """Return the least tile that `tl.dot` accepts for that type, under that Triton."""
        limits = [each for each in self.smallest if each.bits == BITS_OF_TYPE[type] and each.since <= triton]
        return max(limits, key=lambda each: each.since).shape if limits else Shape(1, 1, 1)

    def past_faults(self, type: str, dot: Dot, triton: Version) -> Dot:
        """Return the dot, or a larger one if Triton has a fault at that size."""
        for fault in self.faults:
            if type in fault.types and fault.since <= triton < fault.before and fault.hits(dot):
                dot = dot.at_least(fault.sound)
        return dot

    def instruction_for(self, type: str, dot: Dot, triton: Version) -> Instruction | None:
        """Return the instruction that Triton picks for a dot that it accepts, or None if it uses FMA."""
        for each in self.instructions:
            if (
                type in (each.type, *each.widens)
                and each.since <= triton < each.before
                and (each.warps is None or (dot.warps in each.warps and dot.batch is None))
                and not (each.narrow and min(dot.m, dot.n) >= 16)
                and any(dot.at_least(tile) == dot for tile in each.tiles)
            ):
                return each
        return None

    def without_gluon(self) -> "Target":
        """Return the same architecture as the portable kernels see it."""
        return replace(self, has_wgmma=False)

    def __hash__(self) -> int:
        """Routes are cached by card, and hashing every field would take longer than a call."""
        return hash(self.name)


@dataclass(frozen=True)
class Gpu:
    """One card: its architecture and its number of SMs."""

    target: Target
    sms: int

    @property
    def rates(self) -> Rates:
        """Return the card's rates, which it must have."""
        assert self.target.rates is not None
        return self.target.rates
