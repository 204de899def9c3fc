"""The dots that Triton's interpreter runs. Nothing is compiled, so the hardware table says what would be."""

from dataclasses import replace

from triton.runtime.interpreter import interpreter_builder

from dotwise.hardware import Target, toolchain
from dotwise.hardware.facts import WIDTHS
from dotwise.runtime.untimed import untimed_autotuning
from dotwise.tools.inspection.frontend import Seen
from dotwise.tools.inspection.records import FMA, Record


def stand_in_for(target: Target) -> None:
    """Give each dot the target's default precision.

    Values stay the interpreter's, so the program runs as ever.
    """
    toolchain.imitation = toolchain.Imitation(target, named=True)
    options = interpreter_builder.options
    interpreter_builder.options = replace(options, allowed_dot_input_precisions=target.precisions)
    untimed_autotuning().__enter__()


def record_of(seen: Seen) -> Record:
    target, version = toolchain.imitation.target, toolchain.table_version()
    if seen.plan:
        instruction = (
            target.instruction_for(seen.multiplied, seen.plan.dot, version) if seen.plan.mode else None
        )
        return seen.record(target.name, instruction.name if instruction else FMA, "table")
    least = target.smallest_tile(seen.type, version) if seen.type in WIDTHS else seen.dot.shape
    if seen.precision not in target.precisions:
        refusal = f"input_precision must be one of {', '.join(target.precisions)}, not {seen.precision}"
    elif seen.dot.at_least(least) != seen.dot:
        refusal = f"the tile must be at least {least}"
    else:
        split = "x" in seen.precision and seen.type == "fp32" and not target.splits
        instruction = None if split else target.instruction_for(seen.multiplied, seen.dot, version)
        return seen.record(target.name, instruction.name if instruction else FMA, "table")
    return seen.record(target.name, None, "table", refusal)
