"""The plan by which `tl_dot` computes one dot on one target. It needs no Triton, so `info` prints it too."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from dotwise.hardware import Dot, Shape, Target, Version
from dotwise.hardware.facts import WIDTHS
from dotwise.numerics.schemes import BF16, DOT_SCHEMES, IEEE, SCHEMES, TF32, WITHOUT_TF32, Scheme

# Sums of this many products of int8 are exact in float32.
EXACT_INT8_DEPTH = 1024

SUM_TYPES = {"int8": "int32", "fp64": "fp64"}
"""The type of the sums, for operands that do not sum in float32."""

FMA_LIMITS = {
    **{"ieee": (8, 128), "tf32": (8, 32), "tf32rn": (2, 8)},
    **{type: {64: (8, 32), 16: (2, 16), 8: (4, 32)}[bits] for type, bits in WIDTHS.items() if bits != 32},
}
"""The greatest K, and products for each thread, at which FMA beats a padded dot on an H100.

The key is the scheme for float32, and otherwise the type. Far past these limits, FMA spills its registers.
"""
WARP = 32


@dataclass(frozen=True)
class DotPlan:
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

    @property
    def multiplied(self) -> str:
        """Return the type that the hardware multiplies."""
        return SCHEMES[self.mode].format.name if self.mode and self.given == "fp32" else self.given


def plan_dot(
    target: Target,
    triton: Version,
    type: str,
    scheme: Scheme,
    dot: Dot,
    smallest: Callable[[str], Shape] | None = None,
) -> DotPlan:
    """Plan one dot on a target.

    `smallest` asks a compiler for the least tile of a type. Without it, the table answers.
    """
    smallest = smallest or partial(target.smallest_tile, triton=triton)
    if type == "fp32":
        plan = plan_float32(target, scheme, dot)
    elif type == "int8" and not target.int8:
        if dot.k > EXACT_INT8_DEPTH:
            raise ValueError(f"on {target.name} a dot of int8 takes K up to {EXACT_INT8_DEPTH}, not {dot.k}")
        plan = DotPlan(None, None, "fp32", "ieee", dot)
    else:
        plan = DotPlan(None, None, type, "ieee", dot)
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
    return replace(
        plan, dot=dot, unchained=instruction is not None and triton < instruction.family.chains_since
    )


def step_up(target: Target, scheme: Scheme) -> Scheme:
    """Return the scheme if the target has it, and otherwise one that is at least as accurate."""
    native = "tf32" if scheme.name == "tf32rn" else scheme.name
    if native in target.precisions and target.multiplies(scheme.format.name):
        return scheme
    if scheme.format == TF32 and target.fast_reduced and target.multiplies(BF16.name):
        return DOT_SCHEMES[WITHOUT_TF32[scheme.name]]
    return IEEE


def interpreted(plan: DotPlan, target: Target) -> DotPlan:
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
    scheme = step_up(target, asked)
    whole = scheme.name in target.precisions and (target.splits or scheme.pieces < 2)
    # Triton's own splitting turns the largest floats into Inf, which a step up must not do.
    if scheme is IEEE or (whole and scheme is asked):
        return DotPlan(scheme, None, "fp32", scheme.name, dot)
    if scheme.format == TF32:
        return DotPlan(scheme, scheme, "fp32", "tf32", dot)
    return DotPlan(scheme, scheme, "bf16", "ieee", dot)
