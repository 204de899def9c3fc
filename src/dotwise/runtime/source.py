"""All that Triton needs to compile a kernel. It can be pickled, and nothing here imports PyTorch.

`hash_from_below` computes a kernel's cache key with its callees first.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import triton
from triton.compiler import ASTSource

from dotwise.language.keys import hash_from_below

FrontEnd = Callable[[], AbstractContextManager]
"""A function that gives a context for Triton's front end, which runs only if the kernel is not in the
cache."""


class Source(NamedTuple):
    """A kernel with the argument types and the options for which it is compiled."""

    kernel: Any
    signature: tuple[dict, dict, dict]
    """Each parameter's type, the constants' values, and what divides the other values."""
    options: dict[str, Any]

    def compile(self, target: Any, front_end: FrontEnd = nullcontext) -> Any:
        hash_from_below(self.kernel)
        if self.kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource

            source = GluonASTSource(self.kernel, *self.signature)
        else:
            source = ASTSource(self.kernel, *self.signature)
        parse = source.make_ir

        def parse_inside(*arguments: Any) -> Any:
            with front_end():
                return parse(*arguments)

        source.make_ir = parse_inside
        return triton.compile(source, target, dict(self.options))

    def __reduce__(self) -> tuple:
        return _restore, (self.kernel.fn.__module__, self.kernel.fn.__name__, *self[1:])


def _restore(module: str, name: str, *rest: Any) -> Source:
    return Source(getattr(import_module(module), name), *rest)
