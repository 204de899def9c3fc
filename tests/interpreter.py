"""Triton's interpreter without the chores that take most of its time and change no result."""

from dataclasses import replace

import numpy as np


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
    interpreter.TensorHandle.__post_init__ = lambda _: None
    _match_each_pair_of_types_once(tl, interpreter)


def _match_each_pair_of_types_once(tl, interpreter):
    """Triton checks the first pair of operands of each two types. Later ones are only broadcast as it was."""
    from triton.language.semantic import TritonSemantic

    known = {}

    def stretched(x, type, shape):
        if x.type.name == type.name:
            return x
        data = x.handle.data
        data = np.broadcast_to(data, shape) if x.type.is_block() else np.full(shape, data, data.dtype)
        return tl.tensor(interpreter.TensorHandle(data, x.handle.dtype.scalar), type)

    def once(match):
        def matching(semantic, lhs, rhs, *flags, **named):
            if (
                semantic.builder is not interpreter.interpreter_builder
                or not type(lhs) is type(rhs) is tl.tensor
            ):
                return match(semantic, lhs, rhs, *flags, **named)
            key = match, lhs.type.name, rhs.type.name, flags, *named.items()
            if found := known.get(key):
                return stretched(lhs, found[0], found[2]), stretched(rhs, found[1], found[2])
            x, y = match(semantic, lhs, rhs, *flags, **named)
            if (x.dtype.name, y.dtype.name) == (lhs.dtype.name, rhs.dtype.name):
                known[key] = x.type, y.type, tuple(map(int, x.shape))
            return x, y

        return matching

    for name in ("binary_op_type_checking_impl", "broadcast_impl_value"):
        setattr(TritonSemantic, name, once(getattr(TritonSemantic, name)))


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
