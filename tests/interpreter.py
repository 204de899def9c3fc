"""Triton's interpreter without two chores that take more than half of its time and change no result."""

from dataclasses import replace


def speed_up():
    from triton.runtime import interpreter

    # It computes checks for integer overflow, and then drops them unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the language again at every call of a function. Once for each module is enough.
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def call_patching_once(function, *arguments, **keywords):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **keywords)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_patching_once
