"""Triton's interpreter without the chores that take most of its time and change no result."""

from dataclasses import replace


def speed_up():
    import triton.language as tl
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

    # It works out the same few types and shapes again for every operation.
    interpreter._get_np_dtype = _remembering(interpreter._get_np_dtype)
    tl.block_type.__init__ = _copying(
        tl.block_type.__init__, lambda type, shape: (str(type), *map(int, shape))
    )
    describe = _remembering(lambda type, make=tl.tensor.__init__: _attributes(make, tl.tensor, None, type))

    def make_tensor(tensor, handle, type):
        vars(tensor).update(describe(type), handle=handle, type=type)

    tl.tensor.__init__ = make_tensor


def _remembering(function):
    """For a function of one type."""
    known = {}

    def remembered(type):
        if (found := known.get(type.name)) is None:
            found = known[type.name] = function(type)
        return found

    return remembered


def _attributes(make, kind, *arguments):
    make(made := object.__new__(kind), *arguments)
    return vars(made)


def _copying(make, key):
    known = {}

    def copy(made, *arguments):
        if (name := key(*arguments)) not in known:
            known[name] = _attributes(make, type(made), *arguments)
        vars(made).update(known[name])

    return copy
