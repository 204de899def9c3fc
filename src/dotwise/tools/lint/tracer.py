"""Find each `tl.dot` in a module, and follow names and types to it.

One pass reads the statements in order. Both arms of a branch count, and a function is read after the scope
that defines it: once with any arguments, and again for each kind of call that the same file makes.

A `Value` is the set of things that an expression may be. `UNKNOWN_TYPE` among them is whatever the caller
passes. `PYTHON_INT`, `PYTHON_FLOAT` and `CONSTEXPR` are a Python int, a Python float, and a compile-time
value that may be either.
"""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dotwise.tools.lint.operations import Arguments, dot_arguments, last_name, result_of
from dotwise.tools.lint.scope import Scope
from dotwise.tools.lint.values import (
    CONSTEXPR,
    FP32,
    INTEGER,
    NO_VALUE,
    NONE,
    PYTHON_FLOAT,
    PYTHON_INT,
    TRITON_LANGUAGE,
    UNKNOWN,
    UNKNOWN_TYPE,
    Function,
    Imported,
    Items,
    Value,
    as_tensor,
    attribute,
    attributes,
    flat,
    imported,
    item,
    join,
    of_type,
    promoted,
)

MOST_NESTING = 500
# These cap the distinct sets of arguments for which a function is traced, and the depth of traced calls.
MOST_CALL_KINDS = 8
MOST_CALL_DEPTH = 8

DOTS = (f"{TRITON_LANGUAGE}.dot", f"{TRITON_LANGUAGE}.core.dot")

_USUAL_NAMES = {"tl": TRITON_LANGUAGE, "triton": "triton"}
_LITERALS = {
    kind: Value([each])
    for kind, each in {float: PYTHON_FLOAT, int: PYTHON_INT, bool: PYTHON_INT, type(None): NONE}.items()
}
_OTHER_LITERAL = Value([CONSTEXPR])
_BUILT_IN = ("range", "float", "int", "len", "print")

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


class NestingError(Exception):
    """Expressions or calls are nested deeper than `MOST_NESTING`."""


@dataclass
class Site:
    """One call of `tl.dot`."""

    call: ast.Call
    scope: Scope
    arguments: Arguments
    """The arguments' values in a call from outside the file, if the function can have one."""
    imports: set[int] = field(default_factory=set)
    """The lines of the imports through which the dot is reached, with 0 if `tl` has none."""
    float32: bool = False
    """Whether the operands can be float32 whatever the caller passes."""
    open: bool = False
    """Whether they are float32 if the caller's tensors are."""

    @property
    def unpacks(self) -> bool:
        """Whether * or ** hides some of the arguments."""
        return ast.Starred in map(type, self.call.args) or "**" in dot_arguments(self.call)


class _Caller(NamedTuple):
    """A function that is being read."""

    is_kernel: bool
    from_outside: bool


def find_dots(module: ast.Module) -> list[Site]:
    tracer = _trace(module, {})
    if tracer.imported_globals:
        tracer = _trace(module, tracer.imported_globals)
    return sorted(tracer.sites.values(), key=lambda site: (site.call.lineno, site.call.col_offset))


def _trace(module: ast.Module, imported_globals: dict[str, Value]) -> "_Tracer":
    """Trace a module's statements, and then the functions that it defines."""
    tracer = _Tracer()
    tracer.block(module.body)
    for name, value in imported_globals.items():
        tracer.scope.names[name] = join(tracer.scope.find(name) or NO_VALUE, value)
    while tracer.waiting:
        tracer.enter(tracer.waiting.pop(), None)
    return tracer


class _Tracer:
    """The state of one pass through a module. Each `visit_` method returns its node's value."""

    def __init__(self) -> None:
        self.scope = Scope()
        self.sites: dict[ast.Call, Site] = {}
        self.waiting: list[Function] = []
        self.homes: dict[ast.AST, Scope] = {}
        self.results: dict[ast.AST, dict[tuple | None, Value]] = {}
        self.callers: list[_Caller] = []
        self.returned = NO_VALUE
        self.nesting = self.loops = 0
        self.globals: set[str] = set()
        self.imported_globals: dict[str, Value] = {}
        """The modules that functions import under a name that they declare global."""

    def enter(self, function: Function, given: Arguments | None) -> Value:
        """Trace a function, and return its value. None for `given` stands for a caller that we cannot see."""
        node, seen = function.node, self.results.setdefault(function.node, {})
        before = self.scope, self.returned, self.loops, self.globals
        self.scope = self.homes[node]
        bound = self._parameters(node.args, given)
        key = None if given is None else tuple(bound.values())
        affordable = len(seen) <= MOST_CALL_KINDS and len(self.callers) <= MOST_CALL_DEPTH
        if key not in seen and (key is None or affordable):
            seen[key] = UNKNOWN
            self.scope, self.returned, self.loops, self.globals = Scope(self.scope), NO_VALUE, 0, set()
            self.scope.names |= bound
            self.callers.append(_Caller(is_jit(node), given is None))
            self.block(node.body)
            self.callers.pop()
            seen[key] = self.returned or UNKNOWN
        self.scope, self.returned, self.loops, self.globals = before
        return seen.get(key, UNKNOWN)

    def _parameters(self, parameters: ast.arguments, given: Arguments | None) -> dict[str, Value]:
        """Return each parameter's value: its argument's, or else what its annotation and default allow."""
        ordered = [*parameters.posonlyargs, *parameters.args]
        defaults = [*[None] * (len(ordered) - len(parameters.defaults)), *parameters.defaults]
        bound = {each.arg: UNKNOWN for each in (parameters.vararg, parameters.kwarg) if each}
        pairs = zip(ordered + parameters.kwonlyargs, defaults + parameters.kw_defaults, strict=True)
        for place, (parameter, default) in enumerate(pairs):
            value = self._declared(parameter.annotation)
            if isinstance(default, ast.Constant) and default.value is None:
                value |= {NONE}
            bound[parameter.arg] = (given and given.get(place, parameter.arg)) or value
        return bound

    def _declared(self, annotation: ast.expr | None) -> Value:
        if annotation is None:
            return UNKNOWN
        return Value([CONSTEXPR]) if last_name(annotation) == "constexpr" else of_type(self.visit(annotation))

    def block(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.visit(node)

    def visit(self, node: Any) -> Value:
        kind = type(node)
        if kind is ast.Name:
            return self.scope.find(node.id) or self._unbound(node.id)
        if kind is ast.Constant:
            return _LITERALS.get(type(node.value), _OTHER_LITERAL)
        if self.nesting >= MOST_NESTING:
            raise NestingError
        self.nesting += 1
        value = _VISITORS.get(kind, _Tracer._children)(self, node)
        self.nesting -= 1
        return value or UNKNOWN

    def _children(self, node: ast.AST) -> None:
        self.block(ast.iter_child_nodes(node))

    def _unbound(self, name: str) -> Value:
        """Return the value of a name that nothing binds, which may have come by `import *`."""
        found: set[Any] = set()
        for star in self.scope.find("*") or ():
            if not isinstance(star, Imported):
                continue
            if star.name.startswith(TRITON_LANGUAGE) and name not in _BUILT_IN:
                found.add(attribute(star, name))
            if name in _USUAL_NAMES:
                return Value([Imported(_USUAL_NAMES[name], star.line, guessed=True)])
        return Value(found) or (
            Value([Imported(TRITON_LANGUAGE, line=0, guessed=True)]) if name == "tl" else UNKNOWN
        )

    def _bind(self, name: str, value: Value) -> None:
        self.scope.names[name] = value
        if name in self.globals and Imported in map(type, value):
            self.imported_globals[name] = join(self.imported_globals.get(name, NO_VALUE), value)

    def _import(self, name: str, value: Value) -> None:
        """Bind an imported name.

        A kernel may have run since an earlier import of it, so a fix must follow that one too.
        """
        names = {each.name for each in value if isinstance(each, Imported)}
        earlier = (each for each in self.scope.names.get(name, ()) if getattr(each, "name", None) in names)
        self._bind(name, value | Value(sorted(earlier)[:1]))

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._bind(target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            for place, each in enumerate(target.elts):
                self._assign(each, item(value, place, len(target.elts)))
        elif isinstance(target, ast.Starred):
            self._assign(target.value, UNKNOWN)
        else:
            self.visit(target)

    def _branch(self, *arms: list[Any]) -> bool:
        """Trace the arms of a branch and merge their names.

        An arm that leaves the function binds nothing afterwards.
        """
        outer, scopes = self.scope, []
        for arm in arms:
            self.scope = Scope(outer)
            self.block(arm)
            if not (arm and isinstance(arm[-1], ast.Return | ast.Raise)):
                scopes.append(self.scope)
        self.scope = outer
        return outer.merge(scopes)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            self._import(alias.asname or name, imported(Imported(name, node.lineno)))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = Imported("." * node.level + (node.module or ""), node.lineno)
        for alias in node.names:
            if alias.name == "*":
                value = join(self.scope.find("*") or NO_VALUE, Value([module]))
            elif alias.name in _USUAL_NAMES:
                value = Value([Imported(_USUAL_NAMES[alias.name], node.lineno, guessed=True)])
            else:
                value = imported(attribute(module, alias.name))
            self._import(alias.asname or alias.name, value)

    def visit_Global(self, node: ast.Global) -> None:
        self.globals |= set(node.names)

    def visit_FunctionDef(self, node: _Definition) -> None:
        self.block(node.decorator_list)
        function, self.homes[node] = Function(node), self.scope
        self.scope.names[node.name] = Value([function if is_jit(node) else UNKNOWN_TYPE])
        self.waiting.append(function)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer = self.scope
        self.scope = Scope(outer)
        self.block(node.body)
        # Its methods do not see its names.
        self.scope.names.clear()
        self.scope = outer
        outer.names[node.name] = UNKNOWN

    def visit_Lambda(self, node: ast.Lambda) -> None:
        outer = self.scope
        self.scope = Scope(outer)
        self.scope.names |= self._parameters(node.args, None)
        self.visit(node.body)
        self.scope = outer

    def visit_Return(self, node: ast.Return) -> None:
        if node.value:
            value = self.visit(node.value)
            self.returned = join(self.returned, value)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        if isinstance(node.value, ast.Call) and (module := _imported_by(node.value)):
            value = imported(Imported(module, node.lineno))
        for target in node.targets:
            self._assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign | ast.NamedExpr) -> Value | None:
        value = self.visit(node.value) if node.value else None
        if value:
            self._assign(node.target, value)
        return value

    visit_NamedExpr = visit_AnnAssign

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(
            node.target,
            promoted(self.visit(node.target), self.visit(node.value), isinstance(node.op, ast.Div)),
        )

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._branch(node.body, node.orelse)

    def visit_Try(self, node: ast.Try) -> None:
        self._branch(node.body + node.orelse, *(handler.body for handler in node.handlers))
        self.block(node.finalbody)

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self._branch([], *(case.body for case in node.cases))

    def visit_For(self, node: ast.For | ast.While) -> None:
        self.visit(node.iter if isinstance(node, ast.For) else node.test)
        if isinstance(node, ast.For):
            self._assign(node.target, UNKNOWN)
        self.loops += 1
        # A later round sees what an earlier one has bound. Inner loops are read again with the outermost.
        if self._branch(node.body, []) and self.loops == 1:
            self._branch(node.body, [])
        self.loops -= 1
        self.block(node.orelse)

    visit_While = visit_For

    def visit_BinOp(self, node: ast.BinOp) -> Value:
        return promoted(self.visit(node.left), self.visit(node.right), type(node.op) is ast.Div)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Value:
        value = self.visit(node.operand)
        return INTEGER if isinstance(node.op, ast.Not) else value

    def visit_Compare(self, node: ast.Compare) -> Value:
        self.block([node.left, *node.comparators])
        return INTEGER

    def visit_IfExp(self, node: ast.IfExp) -> Value:
        self.visit(node.test)
        return join(self.visit(node.body), self.visit(node.orelse))

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> Value:
        # Flat, so that no value grows with the length of the source.
        return Value([Items(tuple(flat(self.visit(each)) for each in node.elts))])

    visit_List = visit_Tuple

    def visit_Subscript(self, node: ast.Subscript) -> Value:
        value, index = self.visit(node.value), node.slice
        self.visit(index)
        if isinstance(index, ast.Constant) and isinstance(index.value, int):
            return item(value, index.value)
        return as_tensor(value)

    def visit_Attribute(self, node: ast.Attribute) -> Value:
        return attributes(self.visit(node.value), node.attr)

    def visit_Call(self, node: ast.Call) -> Value:
        receiver, method = NO_VALUE, ""
        if isinstance(node.func, ast.Attribute):
            receiver, method = self.visit(node.func.value), node.func.attr
            callee = attributes(receiver, method)
        else:
            callee = self.visit(node.func)
        positional = [self.visit(each) for each in node.args]
        given = Arguments(positional, {each.arg or "": self.visit(each.value) for each in node.keywords})
        if ast.Starred in map(type, node.args):
            given = given._replace(positional=[])
        if method and Imported not in map(type, receiver):
            return (
                result_of(method, given._replace(positional=[receiver, *positional]))
                if method != "dot"
                else UNKNOWN
            )
        result = NO_VALUE
        for each in callee:
            result = join(result, self._call(node, each, given))
        return result

    def _call(self, node: ast.Call, callee: Any, given: Arguments) -> Value:
        """Return the value of a call, for one of the things that its callee may be."""
        if isinstance(callee, Function):
            return self.enter(callee, given)
        if not isinstance(callee, Imported):
            return UNKNOWN
        if callee.name in DOTS and (not callee.guessed or (self.callers and self.callers[-1].is_kernel)):
            self._note(node, callee, given)
        return result_of(callee.name.rpartition(".")[2], given)

    def _note(self, node: ast.Call, dot: Imported, given: Arguments) -> None:
        """Enter a call of `tl.dot` among the sites, with what its operands may be this time."""
        if node not in self.sites:
            self.sites[node] = Site(node, self.scope, given)
        site = self.sites[node]
        site.imports.add(dot.line)
        if not self.callers or self.callers[-1].from_outside:
            site.arguments = given
        # Triton demands one type of both operands.
        a, b = (
            as_tensor(given.get(*each) or UNKNOWN) & {FP32, UNKNOWN_TYPE}
            for each in enumerate(("input", "other"))
        )
        if a and b:
            site.float32 |= FP32 in a | b
            site.open = True


_VISITORS = {
    getattr(ast, name.removeprefix("visit_")): method
    for name, method in vars(_Tracer).items()
    if name.startswith("visit_")
}


def _imported_by(call: ast.Call) -> str | None:
    """Return the module that a call such as `import_module("triton")` names, or None."""
    if last_name(call.func) not in ("import_module", "importorskip") or not call.args:
        return None
    return str(call.args[0].value) if isinstance(call.args[0], ast.Constant) else None


def is_jit(node: _Definition) -> bool:
    """Return whether a function has a decorator such as `@triton.jit`."""
    called = (each.func if isinstance(each, ast.Call) else each for each in node.decorator_list)
    return any(last_name(each).endswith("jit") for each in called)
