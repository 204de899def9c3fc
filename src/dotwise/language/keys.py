"""Keys in Triton's cache that are the same in every program."""

from types import ModuleType
from typing import Any

from triton.runtime.jit import JITCallable


def hash_from_below(function: Any) -> str:
    """Return a kernel's cache key, with its callees hashed first.

    In Triton 3.6 the key depends on that order.
    """
    if function.hash is None:
        names, scope = function.fn.__code__.co_names, function.fn.__globals__
        modules = [vars(x) for x in map(scope.get, names) if isinstance(x, ModuleType)]
        for callee in (each.get(name) for each in (scope, *modules) for name in names):
            if isinstance(callee, JITCallable) and callee is not function:
                hash_from_below(callee)
    return function.cache_key
