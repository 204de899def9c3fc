"""Let Triton's interpreter run what libraries write and its compiler takes.

The counter of a `range` loop is a tensor, as in `i.to(tl.int64)`, and a function of the language may have
another name, as after `exp = tl.exp`.
"""

import ast
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import isfunction
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_NAME = "_dotwise_counting"


@contextmanager
def as_the_compiler_reads() -> Iterator[None]:
    """Make the interpreter read a kernel's source as the compiler does.

    It hands its globals on to each kernel's module.
    """
    rewriter = interpreter.FunctionRewriter
    with (
        patch.multiple(
            rewriter, ast_transformer=_Transformer(), rewrite_ast=_with_aliases(rewriter.rewrite_ast)
        ),
        patch.object(interpreter, _NAME, _counting, create=True),
    ):
        yield


def _with_aliases(rewrite: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap the interpreter's rewriter, so that a kernel's aliases of `tl` functions are looked up at each
    call."""

    def rewriting(rewriter: Any) -> Any:
        names = rewriter.fn.__globals__
        for name in rewriter.fn.__code__.co_names:
            if isfunction(alias := names.get(name)) and tl.core.is_builtin(alias):
                home = sys.modules[alias.__module__]
                if home.__name__.startswith("triton.language."):
                    # The interpreter swaps what that module holds, for the time of each launch.
                    names[name] = partial(_call, home, alias.__name__)
        return rewrite(rewriter)

    return rewriting


def _call(home: ModuleType, name: str, *arguments: Any, **keywords: Any) -> Any:
    return getattr(tl if hasattr(tl, name) else home, name)(*arguments, **keywords)


class _Transformer(interpreter.ASTTransformer):
    """The interpreter's rewriter of source, which also sends each `range` loop through `_counting`."""

    def visit_For(self, node: ast.For) -> ast.AST:
        if isinstance(loop := node.iter, ast.Call) and ast.unparse(loop.func).rpartition(".")[2] == "range":
            loop.func, loop.args = ast.Name(_NAME, ast.Load()), [loop.func, *loop.args]
        return self.generic_visit(node)


def _counting(loop: Callable[..., range], *bounds: Any, **keywords: Any) -> Iterator[tl.tensor]:
    """Yield the counter of a loop as a tensor, in 64 bits if a bound needs them."""
    numbers = loop(*bounds, **keywords)
    wide = any(isinstance(each, tl.tensor) and each.dtype.primitive_bitwidth == 64 for each in bounds)
    wide |= max(abs(numbers.start), abs(numbers.stop)) >= 2**31
    type, stored = (tl.int64, np.int64) if wide else (tl.int32, np.int32)
    return (tl.tensor(interpreter.TensorHandle(np.array([each], stored), type), type) for each in numbers)
