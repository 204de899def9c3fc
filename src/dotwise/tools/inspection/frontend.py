"""Listen to the dots that Triton's front end meets, as it compiles or as it interprets.

The compiled code no longer says whether a precision was asked for, or that a dot came from `tl_dot`.

A bare `tl.dot` is raised if dotwise has put `tl_dot` in its place, for float32's accuracy. A plan has a `cut`
if `tl_dot` rounds or splits the operands itself. A place has a `generator` only while its kernel compiles.
"""

import inspect
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import triton.language as tl

from dotwise.hardware import Dot, Target
from dotwise.hardware.dot_plan import DotPlan
from dotwise.language import call, intercept, raising
from dotwise.language.intercept import DotCall, Place, Proceed
from dotwise.numerics.schemes import SCHEMES
from dotwise.tools.inspection.records import FMA, Record

_BUILTIN, _SIGNATURE = tl.dot.__code__, inspect.signature(tl.dot)  # noqa: TID251


class Seen(NamedTuple):
    """A dot as the front end has met it."""

    place: Place
    type: str
    """The operands' type, by Triton's name."""
    dot: Dot
    precision: str
    asked: bool
    """Whether the call has stated its precision."""
    plan: DotPlan | None = None
    """The plan of a `tl_dot`, or None for a bare `tl.dot`."""
    is_raised: bool = False
    """Whether it is a bare `tl.dot`, which dotwise has raised by that plan."""

    @property
    def multiplied(self) -> str:
        """Return the type that the hardware gets."""
        if self.plan:
            return self.plan.multiplied
        return (
            SCHEMES[self.precision].format.name
            if self.type == "fp32" and self.precision in SCHEMES
            else self.type
        )

    def record(
        self, target: Target, instruction: str | None, evidence: str, refusal: str | None = None
    ) -> Record:
        """Return the dot's record, given the instruction that it became or the reason for its refusal."""
        shape = "x".join(str(size) for size in (self.dot.batch, *self.dot.shape) if size)
        where = (os.path.abspath(self.place.path), self.place.lines.start, self.place.function, target.name)
        record = Record(*where, "tl_dot" if self.plan and not self.is_raised else "tl.dot", self.type, shape)
        record = record._replace(instruction=instruction, evidence=evidence, refusal=refusal)
        if self.type != "fp32":
            return record
        runs_as = self.plan.runs_as if self.plan else self.precision
        in_float32 = [FMA, *(each.name for each in target.instructions if each.type == "fp32")]
        # Triton rounds nothing for a dot that misses the TF32 instruction, but `tl_dot` may have.
        if instruction in in_float32 and not (self.plan and self.plan.cut):
            runs_as = "ieee"
        return record._replace(precision=self.precision, asked=self.asked, runs_as=instruction and runs_as)


class _Listeners(threading.local):
    """The functions that are told of each dot in this thread."""

    compiling: Callable[[Seen], None] | None = None
    """The listener to the dots that this thread compiles."""
    interpreting: Callable[[Seen], None] | None = None
    """The listener to the dots that this thread's launch interprets."""


listeners = _Listeners()


@cache
def listen() -> None:
    """Tell `listeners` of every dot from now on."""
    call.listeners.append(_hear_plan)
    intercept.add_handler(_hear_dot)


def _tell(seen: Seen) -> None:
    if listener := listeners.compiling if seen.place.generator else listeners.interpreting:
        listener(seen)


def _hear_plan(type: str, tile: Dot, precision: str, plan: DotPlan) -> None:
    """Report a call of `tl_dot`, or a bare dot that is raised, once its plan is known."""
    # `torch.compile` makes a copy of `tl_dot` in a file of its own.
    place = next(x for x in intercept.places() if not x.is_in("language") and x.function != "tl_dot")
    if replaced := raising.this_thread.replaced:
        _tell(Seen(place, type, tile, replaced, _was_asked(replaced), plan, is_raised=True))
    else:
        _tell(Seen(place, type, tile, precision, asked=True, plan=plan))


def _hear_dot(proceed: Proceed, dot: DotCall) -> tl.tensor:
    """Report a bare `tl.dot`, and let it proceed. The dots inside `tl_dot` are passed over."""
    if not (listeners.compiling or listeners.interpreting) or (place := next(intercept.places())).is_in(
        "language"
    ):
        return proceed(dot)
    options = dot.semantic.builder.options
    *batch, m, k = (int(size) for size in dot.a.shape)
    tile = Dot(m, int(dot.b.shape[-1]), k, batch[0] if batch else None, getattr(options, "num_warps", 4))
    _tell(Seen(place, dot.a.dtype.name, tile, dot.precision, _was_asked(dot.precision)))
    # The interpreter would refuse Triton's own bfloat16 modes, and one that the target lacks.
    is_refused = dot.precision in SCHEMES and dot.precision not in options.allowed_dot_input_precisions
    return proceed(dot._replace(precision="ieee") if is_refused and not place.generator else dot)


def _was_asked(precision: str) -> bool:
    """Return whether the call stated its precision, from the frame of `tl.dot`'s decorator.

    `tl.dot` itself has put its default in by now.
    """
    frame = next(each.f_locals for each in intercept.frames() if each.f_code is _BUILTIN)
    given = _SIGNATURE.bind(*frame["args"], **frame["kwargs"]).arguments
    stated, allowed = (
        tl.core._unwrap_if_constexpr(given.get(name)) for name in ("input_precision", "allow_tf32")
    )
    return stated is not None or (allowed is not None and bool(allowed) == (precision == "tf32"))
