"""The dots that Triton's interpreter runs. Nothing is compiled, so the hardware table says what would be.

A `Seen` is a dot as Triton's front end has met it. Only a `tl_dot` has a `plan`, whose `mode` is None if it
multiplies by FMA and calls no `tl.dot`. A target `splits` if Triton carries out its split precisions, and
does not just multiply in float32.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from dotwise.hardware import Target, toolchain
from dotwise.hardware.facts import BITS_OF_TYPE
from dotwise.tools.inspection.frontend import Seen, listen, listeners
from dotwise.tools.inspection.records import FMA, Record


@contextmanager
def imitating(target: Target) -> Iterator[None]:
    """Give each dot the target's default precision.

    Values stay the interpreter's, so the program runs as ever.
    """
    options = replace(interpreter_builder.options, allowed_dot_input_precisions=target.precisions)
    with (
        patch.object(toolchain, "imitation", toolchain.Imitation(target, named=True)),
        patch.object(interpreter_builder, "options", options),
    ):
        yield


@contextmanager
def listening(write: Callable[[Record], None], kernel: str | None = None) -> Iterator[None]:
    """Record the dots of one launch when it ends, since one dot can decide the instruction of another."""
    listen()
    seen: dict[Seen, None] = {}
    before, listeners.interpreting = listeners.interpreting, seen.setdefault
    try:
        yield
    finally:
        listeners.interpreting = before
        for each in seen:
            if before:
                before(each)
        for record in _records_of(list(seen)):
            write(record._replace(kernel=kernel))


def recording(write: Callable[[Record], None]) -> AbstractContextManager[Any]:
    """Record the dots of every launch."""
    run = InterpretedFunction.run

    def run_and_record(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
        with listening(write, kernel.fn.__name__):
            return run(kernel, *arguments, **keywords)

    return patch.object(InterpretedFunction, "run", run_and_record)


def _records_of(launch: list[Seen]) -> list[Record]:
    """Return the records of one launch's dots. On Intel, one dot that goes to FMA takes all with it."""
    target = toolchain.imitation.target
    found = [(seen, *_instruction_or_refusal(seen, target)) for seen in launch]
    # The chain of FMA that `tl_dot` writes for a shallow tile is no dot to the compiler.
    missed = any(name == FMA and (seen.plan is None or seen.plan.mode) for seen, name, _ in found)
    return [
        seen.record(target, FMA if name and missed and target.all_or_none else name, "table", refusal)
        for seen, name, refusal in found
    ]


def _instruction_or_refusal(seen: Seen, target: Target) -> tuple[str | None, str | None]:
    """Return the instruction that the hardware table gives a dot, or why the compiler would refuse it."""
    version = toolchain.table_version()
    if seen.plan:
        instruction = seen.plan.instruction(target, version)
        return instruction.name if instruction else FMA, None
    least = target.smallest_tile(seen.type, version) if seen.type in BITS_OF_TYPE else seen.dot.shape
    if seen.precision not in target.precisions:
        return None, f"input_precision must be one of {', '.join(target.precisions)}, not {seen.precision}"
    if seen.dot.at_least(least) != seen.dot:
        return None, f"the tile must be at least {least}"
    split = "x" in seen.precision and seen.type == "fp32" and not target.splits
    instruction = None if split else target.instruction_for(seen.multiplied, seen.dot, version)
    if instruction is None and seen.precision == "tf32":
        instruction = target.instruction_for(seen.type, seen.dot, version)
    return instruction.name if instruction else FMA, None
