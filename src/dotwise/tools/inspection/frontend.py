"""Listen to the dots that Triton's front end meets, as it compiles or as it interprets.

The compiled code no longer says whether a precision was asked for, or that a dot came from `tl_dot`.
"""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.compiler.code_generator import CodeGenerator
from triton.language.semantic import TritonSemantic

import dotwise
from dotwise.hardware import Dot, dot_plan
from dotwise.hardware.dot_plan import DotPlan
from dotwise.numerics.schemes import SCHEMES
from dotwise.tools.inspection.records import FMA, Record

_PACKAGE = os.path.dirname(dotwise.__file__)
_LANGUAGE = os.path.join(_PACKAGE, "language", "")
_MACHINERY = (
    os.path.join(triton.__path__[0], ""),
    *(os.path.join(_PACKAGE, x, "") for x in (os.path.join("tools", "inspection"), "emulate")),
)
_BUILTIN, _SIGNATURE = tl.dot.__code__, inspect.signature(tl.dot)  # noqa: TID251


class Place(NamedTuple):
    path: str
    lines: range
    function: str
    compiling: bool


class Seen(NamedTuple):
    place: Place
    type: str
    dot: Dot
    precision: str
    asked: bool
    plan: DotPlan | None = None
    """The plan of a `tl_dot`, or None for a bare `tl.dot`."""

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
        self, target: str, instruction: str | None, evidence: str, refusal: str | None = None
    ) -> Record:
        shape = "x".join(str(size) for size in (self.dot.batch, *self.dot.shape) if size)
        where = (os.path.abspath(self.place.path), self.place.lines.start, self.place.function, target)
        record = Record(*where, "tl_dot" if self.plan else "tl.dot", self.type, shape)
        record = record._replace(instruction=instruction, evidence=evidence, refusal=refusal)
        if self.type != "fp32":
            return record
        if self.plan and self.plan.scheme:
            runs_as = self.plan.scheme.name
        else:
            runs_as = "ieee" if instruction == FMA else self.precision
        return record._replace(precision=self.precision, asked=self.asked, runs_as=instruction and runs_as)


class _Listeners(threading.local):
    compiling: Callable[[Seen], None] | None = None


listeners = _Listeners()


def listen(interpreting: Callable[[Seen], None]) -> None:
    """Call this once, before `tl_dot` is imported."""
    plan_dot, dot = dot_plan.plan_dot, TritonSemantic.dot

    def tell(place: Place | None, *facts: Any) -> None:
        if place and (listener := listeners.compiling if place.compiling else interpreting):
            listener(Seen(place, *facts))

    def planning(target: Any, version: Any, type: str, scheme: Any, tile: Dot, *rest: Any) -> DotPlan:
        plan = plan_dot(target, version, type, scheme, tile, *rest)
        if sys._getframe(1).f_code.co_filename.startswith(_LANGUAGE):
            # `torch.compile` makes a copy of `tl_dot` in a file of its own.
            callers = (
                each
                for each in _places()
                if not each.path.startswith(_LANGUAGE) and each.function != "tl_dot"
            )
            tell(next(callers, None), type, tile, scheme.name, True, plan)
        return plan

    def multiplying(semantic: Any, a: Any, b: Any, acc: Any, precision: str | None, *rest: Any) -> Any:
        place, options = next(_places(), None), semantic.builder.options
        if place and not place.path.startswith(_LANGUAGE):
            *batch, m, k = (int(size) for size in a.shape)
            tile = Dot(m, int(b.shape[-1]), k, batch[0] if batch else None, getattr(options, "num_warps", 4))
            name = (precision or options.default_dot_input_precision).lower()
            tell(place, a.dtype.name, tile, name, _was_asked(name))
            # The interpreter would refuse Triton's own bfloat16 modes, and one that the target lacks.
            if not place.compiling and name in SCHEMES and name not in options.allowed_dot_input_precisions:
                precision = "ieee"
        return dot(semantic, a, b, acc, precision, *rest)

    dot_plan.plan_dot, TritonSemantic.dot = planning, multiplying  # type: ignore[assignment]


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _places() -> Iterator[Place]:
    """Yield the calls in kernels that have led here, the latest first."""
    visits = [each.f_locals for each in _frames() if each.f_code is CodeGenerator.visit_Call.__code__]
    for visit in visits:
        generator, node = visit["self"], visit["node"]
        lines = range(generator.begin_line + node.lineno, generator.begin_line + node.end_lineno + 1)
        yield Place(generator.file_name, lines, generator.jit_fn.fn.__name__, True)
    for frame in () if visits else _frames():
        if not frame.f_code.co_filename.startswith(_MACHINERY):
            line = frame.f_lineno
            yield Place(frame.f_code.co_filename, range(line, line + 1), frame.f_code.co_name, False)


def _was_asked(precision: str) -> bool:
    """Return whether the call stated its precision, from the frame of `tl.dot`'s decorator.

    `tl.dot` itself has put its default in by now.
    """
    call = next(each.f_locals for each in _frames() if each.f_code is _BUILTIN)
    given = _SIGNATURE.bind(*call["args"], **call["kwargs"]).arguments
    stated, allowed = (
        tl.core._unwrap_if_constexpr(given.get(name)) for name in ("input_precision", "allow_tf32")
    )
    return stated is not None or (allowed is not None and bool(allowed) == (precision == "tf32"))
