"""How `tl_dot` computes one dot on one target. It needs no Triton, so `dotwise info` can tell too."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from dotwise.hardware import Shape, Target, Version
from dotwise.schemes import BF16, DOT_SCHEMES, IEEE, SCHEMES, TF32, WITHOUT_TF32, Scheme

# Sums of this many products of int8 are exact in float32.
EXACT_INT8_DEPTH = 1024

SUM_TYPES = {"int8": "int32", "fp64": "fp64"}
"""Of the operands' types that do not sum in float32."""


@dataclass(frozen=True)
class DotPlan:
    scheme: Scheme | None
    """The arithmetic of float32 operands. None for other types."""
    cut: Scheme | None
    """The pieces that `tl_dot` cuts itself. None if `tl.dot` gets the operands whole."""
    given: str
    """The type that `tl.dot` gets."""
    mode: str
    """And its `input_precision`."""
    tile: Shape
    """Its tile, which is padded with zeros if it is larger than the caller's."""

    @property
    def multiplied(self) -> str:
        """The type that the hardware gets."""
        return SCHEMES[self.mode].format.name if self.given == "fp32" else self.given


def plan_dot(
    target: Target,
    triton: Version,
    type: str,
    scheme: Scheme,
    tile: Shape,
    smallest: Callable[[str], Shape] | None = None,
) -> DotPlan:
    """`smallest` asks a compiler for the least tile of a type. Without one, the table answers."""
    smallest = smallest or partial(target.smallest_tile, triton=triton)
    if type == "fp32":
        plan = _plan_float32(target, scheme, tile)
    elif type == "int8" and not target.int8:
        if tile.k > EXACT_INT8_DEPTH:
            raise ValueError(f"on {target.name} a dot of int8 takes K up to {EXACT_INT8_DEPTH}, not {tile.k}")
        plan = DotPlan(None, None, "fp32", "ieee", tile)
    else:
        plan = DotPlan(None, None, type, "ieee", tile)
    # Triton 3.8 takes float32 at K = 8 in its bfloat16 modes too, though their instruction needs 16.
    least = smallest(plan.multiplied if plan.multiplied == "bf16" else plan.given)
    return replace(plan, tile=target.sound_tile(plan.multiplied, tile.at_least(least), triton))


def step_up(target: Target, scheme: Scheme) -> Scheme:
    """The scheme itself if the target has it, and otherwise one that is at least as accurate."""
    native = "tf32" if scheme.name == "tf32rn" else scheme.name
    if native in target.precisions and target.multiplies(scheme.format.name):
        return scheme
    if scheme.format == TF32 and target.fast_reduced and target.multiplies(BF16.name):
        return DOT_SCHEMES[WITHOUT_TF32[scheme.name]]
    return IEEE


def interpreted(plan: DotPlan, target: Target) -> DotPlan:
    """The same arithmetic for Triton's interpreter, which has no mode but "ieee" and no bfloat16."""
    cut = plan.scheme if plan.scheme is not None and plan.scheme.pieces else None
    if cut is not None and cut.name == "tf32":
        cut = replace(cut, roundings=(target.tf32_rounding,))
    return replace(plan, cut=cut, given="fp32" if plan.given == "bf16" else plan.given, mode="ieee")


def _plan_float32(target: Target, asked: Scheme, tile: Shape) -> DotPlan:
    scheme = step_up(target, asked)
    whole = scheme.name in target.precisions and (target.splits or scheme.pieces < 2)
    # Triton's own splitting turns the largest floats into Inf, which a step up must not do.
    if scheme is IEEE or (whole and scheme is asked):
        return DotPlan(scheme, None, "fp32", scheme.name, tile)
    if scheme.format == TF32:
        return DotPlan(scheme, scheme, "fp32", "tf32", tile)
    return DotPlan(scheme, scheme, "bf16", "ieee", tile)
