"""The plan by which `tl_dot` computes one dot on one target. It needs no Triton, so `info` prints it too.

A scheme cuts each value into pieces of a narrower format. A level promises the error bound of one scheme, its
`promised_scheme`, and takes the fastest plan that keeps it.

A target `splits` if Triton carries out its split precisions, and `fits_long_chains` if six dots in a row fit
its tensor memory. Its `unit` is the model of its tensor cores. `past_faults` pads a dot past the sizes that
Triton gets wrong. `WITHOUT_TF32` gives each TF32 scheme the cheapest bfloat16 one that is as accurate.
`TILE_DEPTH` is the greatest K that `tl_dot` takes in pieces at "highest".
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from dotwise.hardware import Dot, Instruction, Shape, Target, Version
from dotwise.hardware.dot_cost import Cost, estimate
from dotwise.hardware.facts import BITS_OF_TYPE
from dotwise.numerics.bounds import dot_bound, relative_bound
from dotwise.numerics.schemes import (
    BF16,
    BF16X6,
    DOT_SCHEMES,
    IEEE,
    SCHEMES,
    TF32,
    TILE_DEPTH,
    WITHOUT_TF32,
    Level,
    Scheme,
)

# Sums of this many products of int8 are exact in float32.
EXACT_INT8_DEPTH = 1024

SUM_TYPES = {"int8": "int32", "fp64": "fp64"}
"""The type of the sums, for operands that do not sum in float32."""

FMA_LIMITS = {
    **{"ieee": (8, 128), "tf32": (8, 32), "tf32rn": (2, 8)},
    **{
        type: {64: (8, 32), 16: (2, 16), 8: (4, 32)}[bits]
        for type, bits in BITS_OF_TYPE.items()
        if bits != 32
    },
}
"""The greatest K, and products for each thread, at which FMA beats a padded dot on an H100.

The key is the scheme for float32, and otherwise the type. Far past these limits, FMA spills its registers.
"""
# This is the number of threads in a warp.
WARP = 32


@dataclass(frozen=True)
class DotPlan:
    """The steps of one `tl_dot`: which pieces it cuts, and what it asks of `tl.dot`."""

    scheme: Scheme | None
    """The arithmetic of float32 operands. None for other types."""
    cut: Scheme | None
    """The pieces that `tl_dot` cuts itself. None if the operands stay whole."""
    given: str
    """The type of the operands that `tl.dot` gets."""
    mode: str | None
    """The `input_precision` for `tl.dot`. None for a chain of FMA in its place."""
    dot: Dot
    """The dot's sizes, with any padding of zeros."""
    unchained: bool = False
    """Whether it must be kept from following another dot through one accumulator, which is miscompiled."""
    guarded: bool = False
    """Whether the tiles are scaled clear of subnormals, and go to FMA where that could overflow."""

    @property
    def multiplied(self) -> str:
        """Return the type that the hardware multiplies."""
        return SCHEMES[self.mode].format.name if self.mode and self.given == "fp32" else self.given

    @property
    def runs_as(self) -> str:
        """Return the name of the arithmetic of float32 operands."""
        assert self.scheme is not None
        return "guarded " * self.guarded + self.scheme.name

    def instruction(self, target: Target, triton: Version) -> Instruction | None:
        """Return the matrix instruction that the dot compiles to, or None for FMA."""
        return target.instruction_for(self.multiplied, self.dot, triton) if self.mode else None

    def cost(self, target: Target, triton: Version) -> Cost:
        """Estimate what a dot of float32 operands compiles to."""
        assert self.scheme is not None
        instruction = self.instruction(target, triton)
        return estimate(target, instruction, self.dot, self.scheme, self.cut is not None, self.guarded)


def plan_dot(
    target: Target,
    triton: Version,
    type: str,
    precision: Level | Scheme,
    dot: Dot,
    smallest: Callable[[str], Shape] | None = None,
) -> DotPlan:
    """Plan one dot on a target.

    `smallest` asks a compiler for the least tile of a type. Without it, the table answers.
    """
    smallest = smallest or partial(target.smallest_tile, triton=triton)
    if type == "fp32" and isinstance(precision, Level):
        plans = (
            _fit(each, target, triton, type, smallest) for each in plans_for(precision, target, triton, dot)
        )
        # Pieces that miss the tensor cores would be both slower and coarser than "ieee".
        useful = (each for each in plans if each.scheme is IEEE or each.instruction(target, triton))
        return min(useful, key=lambda each: each.cost(target, triton).time)
    if type == "fp32" and isinstance(precision, Scheme):
        plan = plan_float32(target, precision, dot)
    elif type == "int8" and not target.int8:
        if dot.k > EXACT_INT8_DEPTH:
            raise ValueError(f"on {target.name} a dot of int8 takes K up to {EXACT_INT8_DEPTH}, not {dot.k}")
        plan = DotPlan(None, None, "fp32", "ieee", dot)
    else:
        plan = DotPlan(None, None, type, "ieee", dot)
    return _fit(plan, target, triton, type, smallest)


def plans_for(level: Level, target: Target, triton: Version, dot: Dot) -> list[DotPlan]:
    """List the plans that keep a level's bound on that target, the most accurate first."""
    plans = [plan_float32(target, IEEE, dot)]
    if level.promised_scheme is IEEE:
        if (
            dot.k <= TILE_DEPTH
            and target.runs(BF16X6)
            and target.fits_long_chains(triton)
            and dot_bound(BF16X6, dot.k, target.unit) <= relative_bound(IEEE, dot.k)
        ):
            plans.append(replace(_cut_here(BF16X6, dot), guarded=True))
        return plans
    # Nothing bounds the sums of the other targets' matrix instructions.
    if not (target.unit or target.has_tf32):
        return plans
    has_tf32 = step_up(target, SCHEMES["tf32"]).format == TF32
    plans.append(_cut_here(SCHEMES["tf32rn" if has_tf32 else WITHOUT_TF32["tf32rn"]], dot))
    if level.promised_scheme.format == BF16:
        # Hardware that rounds would turn the largest floats into Inf.
        if has_tf32 and target.tf32_rounding == "truncate":
            plans.append(plan_float32(target, SCHEMES["tf32"], dot))
        plans.append(_cut_here(level.promised_scheme, dot))
    return plans


def _fit(
    plan: DotPlan, target: Target, triton: Version, type: str, smallest: Callable[[str], Shape]
) -> DotPlan:
    """Return the plan with a tile that the compiler accepts, or FMA in its place."""
    dot = plan.dot
    # Triton 3.8 takes float32 at K = 8 in its bfloat16 modes too, though their instruction needs 16.
    least = smallest(plan.multiplied if plan.multiplied == "bf16" else plan.given)
    if dot.k < least.k:
        # TF32 keeps its rounding, so that a small tile shows the error of a large one.
        kept = plan.scheme if plan.scheme is None or plan.scheme.pieces == 1 else IEEE
        deepest, most = FMA_LIMITS[kept.name if kept else type]
        if dot.k <= deepest and (dot.batch or 1) * dot.m * dot.n * dot.k <= most * WARP * dot.warps:
            return DotPlan(kept, _pieces(kept, target), SUM_TYPES.get(type, "fp32"), None, dot)
    dot = target.past_faults(plan.multiplied, dot.at_least(least), triton)
    instruction = target.instruction_for(plan.multiplied, dot, triton)
    if instruction is None and plan.mode == "tf32" and plan.cut is None:
        # Triton multiplies in float32 where the tile is too small for the TF32 instruction.
        return _fit(plan_float32(target, IEEE, dot), target, triton, type, smallest)
    unchained = instruction is not None and triton < instruction.family.chains_since
    return replace(plan, dot=dot, unchained=unchained)


def step_up(target: Target, scheme: Scheme) -> Scheme:
    """Return the scheme if the target has it, and otherwise one that is at least as accurate."""
    native = "tf32" if scheme.name == "tf32rn" else scheme.name
    if native in target.precisions and target.multiplies(scheme.format.name):
        return scheme
    if scheme.format == TF32 and target.has_tf32 and target.multiplies(BF16.name):
        return DOT_SCHEMES[WITHOUT_TF32[scheme.name]]
    return IEEE


def for_interpreter(plan: DotPlan, target: Target) -> DotPlan:
    """Return a plan with the same arithmetic for Triton's interpreter, which has only "ieee" and no
    bfloat16."""
    given = "fp32" if plan.given == "bf16" else plan.given
    return replace(plan, cut=_pieces(plan.scheme, target), given=given, mode=plan.mode and "ieee")


def _pieces(scheme: Scheme | None, target: Target) -> Scheme | None:
    """Return the pieces to cut by hand for the arithmetic that the scheme has on that target."""
    if scheme is None or not scheme.pieces:
        return None
    return replace(scheme, roundings=(target.tf32_rounding,)) if scheme.name == "tf32" else scheme


def plan_float32(target: Target, asked: Scheme, dot: Dot) -> DotPlan:
    """Plan a float32 dot in a scheme: by Triton's own mode if the target has that, or by pieces cut here."""
    scheme = step_up(target, asked)
    whole = scheme.name in target.precisions and (target.splits or scheme.pieces < 2)
    # Triton's own splitting turns the largest floats into Inf, which a step up must not do.
    if scheme is IEEE or (whole and scheme is asked):
        return DotPlan(scheme, None, "fp32", scheme.name, dot)
    return _cut_here(scheme, dot)


def _cut_here(scheme: Scheme, dot: Dot) -> DotPlan:
    """Return the plan in which `tl_dot` cuts the scheme's pieces itself."""
    if scheme.format == TF32:
        return DotPlan(scheme, scheme, "fp32", "tf32", dot)
    return DotPlan(scheme, scheme, "bf16", "ieee", dot)
