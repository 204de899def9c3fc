"""Mark the Triton kernels that a graph records under float32's accuracy, so that they are always raised.

To **raise** a kernel is to compile its TF32 dots at float32's accuracy. The mark is a comment in its source.
A compiled graph runs no module hook and enters no block, but its kernels keep their source.

A `Choice` is the precision in force, with the operators that it covers. `KERNELS_OP` is the name among those
for other libraries' Triton kernels.
"""

from collections import defaultdict
from copy import copy
from functools import cache
from types import FunctionType
from typing import Any

from dotwise.numerics.schemes import is_float32
from dotwise.override.kernels import ALWAYS_RAISE_MARK, flex
from dotwise.runtime.choices import Choice
from dotwise.runtime.compat import triton_operators
from dotwise.runtime.level import KERNELS_OP


def call_marked(function: Any, choice: Choice, arguments: tuple, options: dict[str, Any]) -> Any:
    """Call an operator that holds a kernel or a graph, and mark its kernels if the choice says so."""
    name, is_fine = function.name(), is_float32(choice.precision)
    if name in triton_operators.USER_KERNELS:
        if is_fine and choice.covers(KERNELS_OP):
            options = triton_operators.with_kernel_replaced(options, _marked)
    elif name in triton_operators.FLEX_ATTENTION:
        if choice.covers("attention") or (is_fine and choice.covers(KERNELS_OP)):
            flex.install()
            # Each of its kernel options becomes a constant in the source.
            arguments = tuple(flex.marked(x, is_fine) if isinstance(x, dict) else x for x in arguments)
    else:
        raise NotImplementedError(
            f"a dotwise precision inside a compiled function cannot reach the graph that {name} holds; "
            "put `with dotwise.enabled(...)` around the compiled function instead"
        )
    return function(*arguments, **options)


@cache
def _marked(kernel: Any) -> Any:
    """Return a copy of a kernel, or of its autotuner, that has the mark in its source."""
    marked = copy(kernel)
    if not hasattr(kernel, "src"):
        marked.fn = _marked(kernel.fn)
        if hasattr(kernel, "cache"):
            marked.cache = {}
    elif ALWAYS_RAISE_MARK not in kernel.src:
        # Inductor tells kernels apart by their Python function.
        old = kernel.fn
        marked.fn = FunctionType(
            old.__code__, old.__globals__, old.__name__, old.__defaults__, old.__closure__
        )
        marked.fn.__annotations__ = old.__annotations__
        marked._unsafe_update_src(kernel.src.replace("(", f"(  # {ALWAYS_RAISE_MARK}\n", 1))
        marked.device_caches = defaultdict(marked.create_binder)
    return marked
