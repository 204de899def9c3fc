"""The meaning of each precision: number formats, schemes and levels.

The kernels, the CPU path and the error bounds all read these records. docs/bounds.md derives the constants.

A value is faint if it is so small beside the largest of its row that its pieces lose bits. The guard
recomputes the elements that those may have spoiled.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

Rounding = Literal["even", "away", "truncate"]
"""A rounding is to nearest with ties to even, to nearest with ties away from zero, or toward zero."""

ROW_TOP = 15
"""Each row is scaled by the power of two that brings its largest magnitude just under 2^ROW_TOP."""

MAX_SHIFT = 126
"""The exponent of the largest scale, chosen so that it and its inverse are normal float32 numbers."""

GUARD_SHARE = 2.0**-27
GUARD_TERMS = 4096
"""Faint values may cost an element GUARD_SHARE * min(K, GUARD_TERMS) of itself before it is recomputed."""

NEAR_OVERFLOW = 2.0**127
"""An element of this size or more is recomputed, so that no scheme's rounding decides what overflows."""

TILE_SCALE = 2.0**24
"""`tl_dot` at "highest" multiplies both tiles by this, so that no bfloat16 piece is subnormal."""
TILE_DEPTH = 256
"""The greatest K of a tile that `tl_dot` scales so."""
TILE_VALUE_LIMIT = NEAR_OVERFLOW / TILE_SCALE
TILE_PRODUCT_LIMIT = NEAR_OVERFLOW / TILE_SCALE**2 / TILE_DEPTH
"""Nothing overflows while each tile's largest value, and the product of those two, are under these limits."""


@dataclass(frozen=True)
class Format:
    """A floating-point format that a tensor core multiplies."""

    name: str
    bits: int
    """Significant bits, the hidden one included."""
    min_exponent: int
    """The least normal number is 2^min_exponent."""
    itemsize: int
    """Bytes that a value takes in memory."""

    @property
    def narrow(self) -> bool:
        """Whether the format's range is smaller than float32's."""
        return self.min_exponent > FP32.min_exponent

    @property
    def largest(self) -> float:
        """The format's greatest finite value."""
        return (2 - 2.0 ** (1 - self.bits)) * 2.0 ** (1 - self.min_exponent)

    def round_bits(self, bits: Any, rounding: Rounding) -> Any:
        """Round float32 values, given as a tensor or an array of int32, to as many bits as this has."""
        spare = FP32.bits - self.bits
        if rounding == "even":
            bits = bits + ((1 << (spare - 1)) - 1) + ((bits >> spare) & 1)
        elif rounding == "away":
            bits = bits + (1 << (spare - 1))
        return bits >> spare << spare


FP32 = Format("fp32", 24, -126, 4)
TF32 = Format("tf32", 11, -126, 4)
BF16 = Format("bf16", 8, -126, 2)
FP16 = Format("fp16", 11, -14, 2)


@dataclass(frozen=True)
class Scheme:
    """One way to multiply float32 matrices: cut each value into pieces, and multiply the pieces."""

    name: str
    format: Format
    """The format of each piece."""
    roundings: tuple[Rounding, ...] = ()
    """The rounding of each piece, largest first, from what the earlier ones left. Plain FMA has none."""
    corrections: tuple[tuple[int, int], ...] = ()
    """The products besides first x first, as (piece of A, piece of B), in the order that they are added."""
    steps: int | None = None
    """The steps that the main product takes in the tensor core before it joins a rounded float32 sum.

    None leaves it there for all of K.
    """
    lifted: bool = True
    """Whether the later pieces are scaled up. If not, all products have one scale, and share one sum."""

    @property
    def promised_scheme(self) -> "Scheme":
        """The scheme whose bound is promised, as for a level. A scheme promises its own."""
        return self

    @property
    def pieces(self) -> int:
        return len(self.roundings)

    @property
    def pieces_of_b(self) -> int:
        """The number of B's pieces that the products use."""
        return 1 + max(piece for _, piece in self.order)

    @property
    def products(self) -> int:
        return 1 + len(self.corrections)

    @property
    def order(self) -> tuple[tuple[int, int], ...]:
        """Return every product in the order for one sum: the corrections first, while the sum is small."""
        return (*self.corrections, (0, 0))

    @property
    def low_piece_scale(self) -> float:
        """Return the factor on the later pieces that keeps them clear of a narrow format's subnormals."""
        return 2.0**self.format.bits if self.format.narrow and self.lifted else 1.0

    @property
    def faint(self) -> float:
        """Return the size under which a scaled value is faint: its pieces, or their products, may
        underflow."""
        if not self.format.narrow:
            return 2.0**-40
        return 2.0 ** (self.format.min_exponent + 1 + (0 if self.lifted else self.format.bits))

    @property
    def loss(self) -> float:
        """Return the most that one faint value can cost an element, in scaled units."""
        if self.format.narrow:
            # Without one of its corrections, a scheme keeps only the first piece of that operand.
            kept = self.pieces if len(self.corrections) > 1 else 1
            lost = 2.0 ** (self.format.min_exponent - self.format.bits) / self.low_piece_scale ** (kept - 1)
        else:
            lost = 2.0**self.format.min_exponent
        return 4 * lost * 2.0**ROW_TOP

    @property
    def exact_single_terms(self) -> bool:
        """Whether a sum with one nonzero term is float32's product.

        The schemes that share a name with a mode of Triton's dot round such a term as that mode does.
        """
        return self.format.narrow

    @property
    def skips_zero_pieces(self) -> bool:
        """Whether a low piece's products may be left out, where it is zero or only faint values have one."""
        return self.format.narrow and self.pieces == 2

    @property
    def cache_key(self) -> str:
        """Return all that a kernel reads of this scheme, as its key in Triton's cache."""
        return repr(
            (self, self.format.narrow, self.low_piece_scale, self.faint, self.loss, self.exact_single_terms)
        )

    def without_low_pieces(self, of_a: bool, of_b: bool) -> "Scheme":
        """Return the scheme for operands of 16 bits, whose first piece holds all but their faint values."""
        kept = tuple((i, j) for i, j in self.corrections if not (i and of_a) and not (j and of_b))
        return replace(self, corrections=kept)

    def __hash__(self) -> int:
        return hash(self.name)


_TWO_PIECES = ((1, 0), (0, 1))

IEEE = Scheme("ieee", FP32)
BF16X6 = Scheme("bf16x6", BF16, ("even", "even", "even"), ((1, 1), (2, 0), (0, 2), *_TWO_PIECES), steps=4)
FP16X3 = Scheme("fp16x3", FP16, ("even", "even"), _TWO_PIECES, steps=4)
FP16X1 = Scheme("fp16x1", FP16, ("even",))

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        IEEE,
        Scheme("tf32", TF32, ("truncate",)),
        Scheme("tf32rn", TF32, ("away",)),
        Scheme("tf32x3", TF32, ("away", "truncate"), _TWO_PIECES, steps=4),
        Scheme("bf16x3", BF16, ("even", "even"), _TWO_PIECES, steps=4),
        BF16X6,
        FP16X3,
        FP16X1,
    )
}

DOT_SCHEMES = {name: scheme for name, scheme in SCHEMES.items() if not scheme.format.narrow}
"""The schemes that `tl_dot` takes. The others need a scale for each whole row, and the guard."""

COARSE_MODES = ("tf32", "bf16x3")
"""The precisions of Triton's own dot that err more than float32."""

WITHOUT_TF32 = {"tf32": "bf16x3", "tf32rn": "bf16x3", "tf32x3": "bf16x6"}
"""The cheapest scheme on bfloat16 pieces that is at least as accurate as each scheme on TF32 pieces."""


@dataclass(frozen=True)
class Level:
    """A promised error bound, met by whichever route is fastest."""

    name: str
    promised_scheme: Scheme
    """The scheme whose bound is promised."""
    fast: Scheme
    """The scheme that is used where it beats PyTorch."""
    settings: tuple[str, ...]
    """The values of PyTorch's `fp32_precision` under which its own kernel keeps the promise.

    The last one is the value that stands for this level.
    """

    def __hash__(self) -> int:
        return hash(self.name)


LEVELS = {
    level.name: level
    for level in (
        Level("highest", IEEE, FP16X3, ("ieee",)),
        Level("high", SCHEMES["tf32rn"], FP16X1, ("ieee", "tf32")),
        Level("medium", Scheme("bf16", BF16, ("even",)), FP16X1, ("ieee", "tf32", "bf16")),
    )
}

DOT_PRECISIONS: dict[str, Level | Scheme] = {**LEVELS, **DOT_SCHEMES}
"""The precisions that `tl_dot` takes."""

_BY_SETTING = {level.settings[-1]: level for level in LEVELS.values()}
_PRECISIONS: dict[str, Level | Scheme] = {**LEVELS, **SCHEMES}


def lookup(precision: object) -> Level | Scheme:
    """Return the level or scheme of that name."""
    if isinstance(precision, str) and precision in _PRECISIONS:
        return _PRECISIONS[precision]
    error = ValueError if isinstance(precision, str) else TypeError
    raise error(
        f"unknown precision {precision!r}; "
        f"use a level ({', '.join(LEVELS)}) or a scheme ({', '.join(SCHEMES)})"
    )


def level_of(setting: str) -> Level:
    """Return the level that a value of PyTorch's `fp32_precision` stands for, or the highest if it is
    unknown."""
    return _BY_SETTING.get(setting) or LEVELS["highest"]


FLOAT32_GRADE, TF32_GRADE = 0, 2
_GRADES = {**dict.fromkeys(("highest", "ieee", "fp16x3", "tf32x3", "bf16x6"), FLOAT32_GRADE), "bf16x3": 1}


def grade_of(precision: str) -> int:
    """Rank a level or a scheme by its usual error: float32's is lowest, and TF32's or worse is highest."""
    return _GRADES.get(precision, TF32_GRADE)


def is_float32(precision: str | None) -> bool:
    """Return whether a precision is named, and is "highest" or a scheme as accurate."""
    return precision is not None and grade_of(precision) == FLOAT32_GRADE


def is_finer_than_tf32(precision: str | None) -> bool:
    """Return whether a precision is named, and TF32 would break its promise."""
    return precision is not None and grade_of(precision) < TF32_GRADE
