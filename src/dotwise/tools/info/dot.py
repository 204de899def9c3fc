"""The description of what one call of `tl_dot` becomes on a target.

Where a target lacks a precision, `tl_dot` steps up to a more accurate one. DPAS is Intel's matrix
instruction. A plan has a `cut` if `tl_dot` rounds or splits the operands itself, and no `mode` if it calls no
`tl.dot` at all. `U` is float32's unit roundoff.
"""

import re
from dataclasses import dataclass

from dotwise.hardware import Dot, Instruction, Target, Version
from dotwise.hardware.dot_plan import DotPlan, plan_dot, step_up
from dotwise.hardware.facts import BITS_OF_TYPE
from dotwise.numerics.bounds import U, dot_bound
from dotwise.numerics.schemes import DOT_PRECISIONS, DOT_SCHEMES, IEEE
from dotwise.tools.info.target import (
    DTYPES,
    EVIDENCE,
    InstructionReport,
    accepts,
    describe_instruction,
    describe_load,
)

MAX_WARPS = 32
MAX_ELEMENTS = 2**20


@dataclass(frozen=True)
class Ranked:
    """The estimate of what one precision compiles to, for a tile of float32."""

    precision: str
    runs_as: str
    matrix_instructions: int
    """The matrix instructions of the whole tile, counted in the instruction's least shape."""
    vector_instructions: int
    """The other instructions of each thread."""
    time: float
    """The time as a share of that of "ieee"."""

    def __str__(self) -> str:
        counts = f"{self.matrix_instructions} matrix instructions, {self.vector_instructions} others a thread"
        other = f", as {self.runs_as}" * (self.runs_as != self.precision)
        return f"{self.time:.2f} of ieee's time: {counts}{other}"


@dataclass(frozen=True)
class DotReport:
    """The answer of `dotwise info --dot`. Its fields are the keys of the JSON."""

    target: str
    triton: str
    checked: str
    """How the target's entry in the hardware table was checked, as a key of `EVIDENCE`."""
    dot: str
    dtype: str
    precision: str
    runs_as: str | None
    """The precision after any step up. None where it does not apply."""
    tile: str
    """The tile's sizes after any padding."""
    instruction: InstructionReport | None
    """The matrix instruction, or None for FMA."""
    loads: dict[str, str]
    """How each operand reaches the instruction, in words."""
    bound: float | None
    """The factor on |a| @ |b| + |acc| that bounds the error, or None if none is known."""
    notes: list[str]
    ranking: list[Ranked]
    """Every precision, the fastest first. It is empty unless the operands are float32."""

    def sections(self) -> dict[str, dict[str, str]]:
        """Return the answer as text: each heading with its rows by name."""
        rows = {
            "precision": self.runs_as or "does not apply to these operands",
            "instruction": str(self.instruction or "FMA on the vector units"),
            **self.loads,
            "bound": f"{self.bound / U:.0f} * 2^-24 * (|a| @ |b| + |acc|)" if self.bound else "",
            "notes": "\n".join(self.notes),
            "evidence": EVIDENCE[self.checked],
        }
        heading = f"tl_dot of {self.dot} {self.dtype} at {self.precision}, on {self.target}"
        ranks = {each.precision: str(each) for each in self.ranking}
        own = {f"{heading} with Triton {self.triton}": {name: text for name, text in rows.items() if text}}
        return own | (
            {"the precisions for this tile, by an estimate of their instructions": ranks} if ranks else {}
        )


def describe_dot(
    target: Target, triton: Version, dot: str, dtype: str, precision: str, warps: int
) -> DotReport:
    """Describe one dot on a target, or raise ValueError if it cannot be written."""
    *batch, m, n, k = _sizes(dot)
    type, tile = DTYPES.get(dtype, dtype), Dot(m, n, k, batch[0] if batch else None, warps)
    usable = [name for name, each in DTYPES.items() if accepts(target, each)]
    if type not in map(DTYPES.get, usable):
        raise ValueError(f"no dot takes {dtype!r} on {target.name}; use one of {', '.join(usable)}")
    if precision not in DOT_PRECISIONS:
        raise ValueError(f"tl_dot has no precision {precision!r}; use one of {', '.join(DOT_PRECISIONS)}")
    if warps > MAX_WARPS or not _is_power_of_two(warps):
        raise ValueError(f"a kernel cannot have {warps} warps; use a power of two up to {MAX_WARPS}")

    plan = plan_dot(target, triton, type, DOT_PRECISIONS[precision], tile)
    instruction = plan.instruction(target, triton)
    bounded = plan.scheme is IEEE or target.unit is not None or instruction is None
    return DotReport(
        target.name,
        "{}.{}".format(*triton),
        "compiled" if plan.guarded else target.checked,
        dot,
        dtype,
        precision,
        plan.runs_as if plan.scheme else None,
        str(plan.dot.shape),
        describe_instruction(instruction) if instruction else None,
        _loads(target, type, instruction),
        dot_bound(plan.scheme, k, target.unit) if plan.scheme and bounded else None,
        _notes(target, type, precision, tile, plan, instruction),
        _rank(target, triton, tile) if type == "fp32" else [],
    )


def _rank(target: Target, triton: Version, tile: Dot) -> list[Ranked]:
    """Estimate each precision's cost for a float32 tile, and list the fastest first."""
    plans = {name: plan_dot(target, triton, "fp32", each, tile) for name, each in DOT_PRECISIONS.items()}
    costs = {name: plan.cost(target, triton) for name, plan in plans.items()}
    return [
        Ranked(name, plans[name].runs_as, cost.matrix, cost.vector, cost.time / costs["ieee"].time)
        for name, cost in sorted(costs.items(), key=lambda item: item[1].time)
    ]


def _sizes(dot: str) -> list[int]:
    """Parse MxNxK or BATCHxMxNxK, and refuse a tile that Triton would refuse."""
    sizes = [*map(int, dot.split("x"))] if re.fullmatch(r"([0-9]{1,7}x){2,3}[0-9]{1,7}", dot) else [0]
    if not all(map(_is_power_of_two, sizes)):
        raise ValueError(
            f"cannot read the dot {dot!r}; write MxNxK or BATCHxMxNxK in powers of two, as 16x16x8"
        )
    *batch, m, n, k = sizes
    if max(batch, default=1) * max(m * n, m * k, k * n) > MAX_ELEMENTS:
        raise ValueError(f"the dot {dot} is too large: a tile in Triton has at most {MAX_ELEMENTS} elements")
    return sizes


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number.bit_count() == 1


def _loads(target: Target, type: str, instruction: Instruction | None) -> dict[str, str]:
    """Return how each operand reaches the instruction, in words."""
    if instruction is None:
        return dict.fromkeys("AB", "read value by value")
    if blocks := [
        each
        for each in target.block_loads
        if each.bits == BITS_OF_TYPE[type] == BITS_OF_TYPE[instruction.type]
    ]:
        return {each.operand + " transposed" * each.transposed: describe_load(each) for each in blocks}
    converted = f"converted to {instruction.type}, and " * (
        BITS_OF_TYPE[type] != BITS_OF_TYPE[instruction.type]
    )
    places = zip("AB", instruction.family.operands, strict=True)
    return {operand: f"{converted}read from {place}" for operand, place in places}


def _notes(
    target: Target, type: str, asked: str, tile: Dot, plan: DotPlan, instruction: Instruction | None
) -> list[str]:
    """Return what a reader should know of a dot's plan, such as a step up or a padded tile."""
    notes, scheme = [], plan.scheme
    if scheme and asked in DOT_SCHEMES and (stepped := step_up(target, DOT_SCHEMES[asked]).name) != asked:
        notes.append(f"Triton has no {asked} for {target.name}, so tl_dot steps up to {stepped}")
    if scheme and scheme.pieces > 1:
        notes.append(f"each value is cut into {scheme.pieces} pieces, for {scheme.products} products")
    elif plan.cut or (plan.multiplied == "tf32" and instruction):
        rounding = plan.cut.roundings[0] if plan.cut else target.tf32_rounding
        notes.append(
            f"the operands are {'truncated to' if rounding == 'truncate' else 'rounded to the nearest'} TF32"
        )
    if plan.guarded:
        notes.append(
            "the tiles are scaled clear of subnormals, and go to FMA if they hold Inf or huge values"
        )
    if plan.dot != tile:
        notes.append(f"the tile is padded with zeros to {plan.dot.shape}")
    if plan.mode is None:
        notes.append("K is too small for tl.dot, and on so small a tile FMA is faster than padding")
    elif instruction is None:
        wanted = step_up(target, DOT_SCHEMES[asked]).format.name if scheme and asked in DOT_SCHEMES else type
        if scheme and asked not in DOT_SCHEMES:
            notes.append("no dot that keeps this level's bound is estimated faster than FMA")
        elif target.multiplies(wanted):
            notes.append("the tile is too small for the tensor cores")
        else:
            notes.append(f"no tensor core takes {type} here")
        if target.all_or_none:
            notes.append("one such dot turns DPAS off for the whole kernel")
    return notes
