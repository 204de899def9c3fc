"""The values that a precision can have, as far as the source shows them.

An `Origin` is a node of some module that a value may come from, with what the tests on the way have shown. A
project's `step` gives what a name stands for, `ends` what an expression can finally be, and `uses` the places
that call or launch a function. A module's `entries` are the values that any dict holds under each key, and
`with_tf32` the nodes behind a test for a GPU that has TF32.
"""

import ast
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dotwise.tools.lint.bindings import FUNCTIONS
from dotwise.tools.lint.operations import last_name
from dotwise.tools.lint.project import Module, Origin, Project

_LOOKUPS = ("get", "getenv", "pop")


class Choice(NamedTuple):
    """One value that a precision can have."""

    value: object
    has_tf32: bool = False
    """Whether a test for the GPU keeps it to those that have TF32."""


class Precisions:
    """A search for a precision's values through constants, locals, defaults, launches, configurations and
    imports."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._steps: dict[Origin, list[Origin]] = {}
        self._choices: dict[frozenset[Origin], frozenset[Choice]] = {}

    def of(self, module: Module, node: ast.expr | None) -> frozenset[Choice]:
        """Return the constants that an expression can evaluate to."""
        if node is None or isinstance(node, ast.Constant):
            return frozenset([Choice(node.value)] if node else [])
        # Many dots read one name, and its callers are gone through once.
        if (start := frozenset(self._step(Origin(module, node)))) not in self._choices:
            self._choices[start] = frozenset(self._follow(start))
        return self._choices[start]

    def _follow(self, start: Iterable[Origin]) -> Iterator[Choice]:
        """Yield the constants that are reached from these origins, step by step."""
        waiting, seen = list(start), set(start)
        for origin in waiting:
            if not isinstance(node := origin.node, ast.Constant):
                waiting += (new := [each for each in self._step(origin) if each not in seen])
                seen.update(new)
            elif not (node.value is None and origin.not_none):
                yield Choice(node.value, origin.has_tf32 or node in origin.module.bindings.with_tf32)

    def _step(self, origin: Origin) -> list[Origin]:
        if origin not in self._steps:
            guarded = origin.has_tf32 or origin.node in origin.module.bindings.with_tf32
            self._steps[origin] = list(dict.fromkeys(self._sources(origin._replace(has_tf32=guarded))))
        return self._steps[origin]

    def _sources(self, origin: Origin) -> Iterable[Origin]:
        """Return the origins that lie one step behind this one."""
        node = origin.node
        if isinstance(node, ast.Attribute) and node.attr == "value":
            return [origin.to(node.value)]
        if isinstance(node, ast.Name | ast.Attribute):
            return self.project.step(origin)
        if isinstance(node, ast.arg):
            return self._passed(origin)
        if isinstance(node, ast.Call):
            return self._returned(origin)
        if isinstance(node, ast.Subscript):
            return self._item(origin, node.value, node.slice)
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or):
            return [*map(origin._replace(not_none=True).to, node.values[:-1]), origin.to(node.values[-1])]
        return map(origin.to, _parts(node))

    def _item(self, origin: Origin, whole: ast.expr, key: ast.expr) -> Iterator[Origin]:
        """Yield the origins of `whole[key]`."""
        wanted = key.value if isinstance(key, ast.Constant) else None
        for each in self.project.ends(origin.to(whole)):
            if isinstance(wanted, str):
                yield from map(each.to, each.module.bindings.entries.get(wanted, ()))
            elif isinstance(each.node, ast.Dict | ast.List | ast.Tuple):
                items = _parts(each.node)
                if isinstance(wanted, int) and not isinstance(each.node, ast.Dict):
                    items = items[wanted : wanted + 1]
                yield from map(each.to, items)

    def _returned(self, origin: Origin) -> Iterator[Origin]:
        """Yield the origins of a call's result."""
        call, name = origin.node, last_name(origin.node.func)
        if name in ("constexpr", "str"):
            yield from map(origin.to, call.args[:1])
        elif name in _LOOKUPS and call.args:
            yield origin.to(call.args[1] if call.args[1:] else ast.Constant(None))
            yield from self._item(origin, getattr(call.func, "value", call.func), call.args[0])
        else:
            for callee in self.project.ends(origin.to(call.func)):
                if isinstance(callee.node, FUNCTIONS):
                    yield from map(callee.to, _results(callee))

    def _passed(self, origin: Origin) -> Iterator[Origin]:
        """Yield what a parameter gets: its default, its arguments, and what a decorator or `**` can
        supply."""
        module, name = origin.module, origin.node.arg
        function = module.bindings.function_of(origin.node)
        signature = function.args
        ordered = [*signature.posonlyargs, *signature.args]
        defaults = [*zip(ordered[::-1], signature.defaults[::-1], strict=False)]
        defaults += zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
        yield from (origin.to(default) for each, default in defaults if each is origin.node)
        if isinstance(function, ast.Lambda):
            return
        ordered = ordered[1:] if ordered and ordered[0].arg in ("self", "cls") else ordered
        supplying = [module] if len(function.decorator_list) > 1 else []
        for use in self.project.uses(module, function):
            call: Any = use.node
            if not use.called or any(each.arg is None for each in call.keywords):
                supplying.append(use.module)
            if use.called:
                given = [each.value for each in call.keywords if each.arg == name]
                for parameter, argument in zip(ordered, call.args, strict=False):
                    if isinstance(argument, ast.Starred):
                        break
                    given += [argument] * (parameter is origin.node)
                yield from (origin.then(Origin(use.module, each)) for each in given)
        for each in dict.fromkeys(supplying):
            yield from (origin.then(Origin(each, value)) for value in each.bindings.entries.get(name, ()))


def _parts(node: Any) -> list[ast.expr]:
    """Return the parts whose value an expression can have: a list's items, or a heuristic's result."""
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return node.elts
    if isinstance(node, ast.Dict):
        return node.values
    if isinstance(node, ast.BoolOp):
        return node.values[-1:]
    return (
        [node.body]
        if isinstance(node, ast.Lambda)
        else [node.value]
        if isinstance(node, ast.NamedExpr)
        else []
    )


def _results(function: Origin) -> list[ast.expr | None]:
    """Return the expressions that a function returns."""
    if isinstance(function.node, ast.Lambda):
        return [function.node.body]
    returns = (each for each in ast.walk(function.node) if isinstance(each, ast.Return))
    return [each.value for each in returns if function.module.bindings.function_of(each) is function.node]
