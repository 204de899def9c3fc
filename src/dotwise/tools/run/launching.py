"""Let a program launch Triton kernels in a prediction, where there may be no GPU to run them.

`dots` enters each kernel's TF32 dots in the report. To raise a kernel is to give its TF32 dots float32's
accuracy. `call_or_none` runs a step so that its failure cannot stop the program. The `imitation` is the GPU
that Triton's interpreter stands in for.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from unittest.mock import patch

from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from dotwise.emulate.machine import answering_for
from dotwise.hardware import Target, devices, toolchain
from dotwise.override import kernels
from dotwise.runtime.compat import storage
from dotwise.runtime.untimed import untimed_autotuning
from dotwise.tools.run.aside import call_or_none
from dotwise.tools.run.dots import Dots

Launching = Callable[[str, list[Tensor], Callable[[], Any]], Any]
"""A function that counts a launch and runs it, given the kernel's name, its tensors and what runs it."""


def stand_in(target: Target, dots: Dots, launching: Launching, patches: ExitStack) -> None:
    """Run each kernel where its tensors are: on a GPU as ever, on the CPU interpreted, and on "meta" not."""
    kernels.install()
    if not devices.has_any_gpu():
        patches.enter_context(answering_for(target))
        patches.enter_context(untimed_autotuning())
    compiled_run, interpreted_run = JITFunction.run, InterpretedFunction.run
    listed: set[tuple[str, bool]] = set()

    def list_dots(kernel: Any, arguments: tuple, options: dict[str, Any]) -> None:
        from dotwise.override.kernels.twins import may_be_coarse

        binary, is_raised = compiled_run(kernel, *arguments, **options | {"warmup": True}), kernels.is_asked()
        if (binary.hash, is_raised) not in listed and may_be_coarse(binary):
            dots.compiled(binary, is_raised)
        listed.add((binary.hash, is_raised))

    def launch(kernel: Any, tensors: list[Tensor], arguments: tuple, options: dict[str, Any]) -> Any:
        if all(x.is_cpu for x in tensors):
            return _interpret(target, dots, partial(_run, interpreted_run, kernel, arguments, options))
        is_compiled = isinstance(kernel, JITFunction)
        if is_compiled:
            call_or_none(list_dots, kernel, arguments, options)
        if any(x.is_meta for x in tensors):
            return None if is_compiled else dots.unread()
        return (compiled_run if is_compiled else interpreted_run)(kernel, *arguments, **options)

    def run(kernel: Any, *arguments: Any, **options: Any) -> Any:
        if options["warmup"] or kernel.fn.__module__.startswith("dotwise."):
            original = compiled_run if isinstance(kernel, JITFunction) else interpreted_run
            return original(kernel, *arguments, **options)
        given = (getattr(x, "base", x) for x in storage.leaves((arguments, options)))
        tensors = [x for x in given if isinstance(x, Tensor)]
        return launching(kernel.fn.__name__, tensors, partial(launch, kernel, tensors, arguments, options))

    for kind in (JITFunction, InterpretedFunction):
        patches.enter_context(patch.object(kind, "run", run))


def _run(run: Callable[..., Any], kernel: Any, arguments: tuple, options: dict[str, Any]) -> Any:
    return run(_interpreted(kernel.fn) if isinstance(kernel, JITFunction) else kernel, *arguments, **options)


@cache
def _interpreted(function: Callable[..., Any]) -> InterpretedFunction:
    # The key is the Python function: hashing a JITFunction fails while the interpreter patches `tl`.
    return InterpretedFunction(function)


def _interpret(target: Target, dots: Dots, run: Callable[[], Any]) -> Any:
    """Run a launch in Triton's interpreter, and list its dots as the target would compile them."""
    from dotwise.emulate.dialect import as_the_compiler_reads
    from dotwise.emulate.libdevice import interpreted_libdevice
    from dotwise.tools.inspection.interpreted import imitating, listening

    def call(function: JITFunction, *arguments: Any, **options: Any) -> Any:
        return _interpreted(function.fn)(*arguments, **options)

    with ExitStack() as stack:
        if not toolchain.imitation.named:
            for each in (imitating(target), as_the_compiler_reads(), interpreted_libdevice()):
                stack.enter_context(each)
        stack.enter_context(patch.object(JITFunction, "__call__", call))
        stack.enter_context(listening(dots.interpreted))
        return run()
