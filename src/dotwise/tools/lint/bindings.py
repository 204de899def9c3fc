"""The statements of a module that can have bound a name, at each place where it is read.

`dotwise lint` computes only types as it searches each file for dots. This walk keeps the statements too,
and runs only where a precision has a name or a fix must find a kernel's launches. `Known` is what the test
of a branch shows about one of its arms.
"""

import ast
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

from dotwise.tools.lint.conditions import Known, facts_by_branch
from dotwise.tools.lint.operations import last_name

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Binding(NamedTuple):
    """One way in which a name may have got its value."""

    node: ast.AST | None
    """A target, a parameter, an imported name, a function or a class. None if the name has no value yet."""
    has_tf32: bool = False
    """Whether it lasts only on a GPU that has TF32."""
    not_none: bool = False
    """Whether a test on the way here has ruled None out."""


_UNBOUND = frozenset([Binding(None)])


@dataclass(eq=False)
class _Frame:
    """A module or a function."""

    outer: Optional["_Frame"]
    lasting: dict[str, set[Binding]] = field(default_factory=dict)
    """The bindings of each name that a function inside this one can see."""
    shared: dict[str, "_Frame"] = field(default_factory=dict)
    """The names that are declared global or nonlocal."""


class Bindings(ast.NodeVisitor):
    """A walk over a module that notes which statements can have bound each name where it is read."""

    def __init__(self, tree: ast.Module, watched: Collection[str] = ()) -> None:
        """Find a module's bindings. The `watched` names can be asked for at any call."""
        self.parents: dict[ast.AST, ast.AST] = {}
        self.mentions: dict[str, list[ast.Name | ast.Attribute | ast.alias]] = defaultdict(list)
        self.attributes: dict[str, list[ast.AST]] = defaultdict(list)
        """The nodes that bind each name in a class, or on any object."""
        self.entries: dict[str, list[ast.expr]] = defaultdict(list)
        """The values that any dict holds under each key."""
        self.with_tf32: set[ast.AST] = set()
        """The expressions that only a GPU with TF32 comes to."""
        self.with_globals: set[Any] = set()
        """The functions that declare a name global."""
        for node in ast.walk(tree):
            self.parents |= dict.fromkeys(ast.iter_child_nodes(node), node)
            self._index(node)

        self._watched, self._top = watched, _Frame(None)
        self._read: dict[tuple[ast.AST, str], tuple[_Frame, frozenset[Binding]]] = {}
        self._waiting: list[tuple[Any, _Frame, bool]] = [(tree, self._top, False)]
        while self._waiting:
            self._enter(*self._waiting.pop())

    def visible_at(self, node: ast.AST, name: str) -> Collection[Binding]:
        """Return the bindings that a name can have at a node.

        There are none if the module does not bind it.
        """
        frame: _Frame | None
        frame, found = self._read[node, name]
        if found or name in frame.lasting:
            return found or _UNBOUND
        while frame and name not in frame.lasting:
            frame = frame.outer
        return frame.lasting[name] if frame else ()

    def exported(self, name: str) -> Collection[Binding]:
        """Return the bindings of a name that another module can import."""
        return self._top.lasting.get(name, ())

    def graft(self, expression: ast.expr, call: ast.Call) -> None:
        """Read an expression of watched names as if it were an argument of the call."""
        for node in ast.walk(expression):
            if isinstance(node, ast.Name):
                self._read[node, node.id] = self._read[call, node.id]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that enclose a node, the innermost first."""
        while node in self.parents:
            yield (node := self.parents[node])

    def function_of(self, node: Any) -> Any:
        """Return the innermost function around a node, or None."""
        return next((each for each in self.ancestors(node) if isinstance(each, FUNCTIONS)), None)

    def _index(self, node: ast.AST) -> None:
        """File a node under the names that it mentions, and under the keys that it gives values."""
        if isinstance(node, ast.alias):
            self.mentions[node.name].append(node)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            self.mentions[node.id].append(node)
        elif isinstance(node, ast.Attribute):
            (self.mentions if isinstance(node.ctx, ast.Load) else self.attributes)[node.attr].append(node)
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                self._enter_under(key, value)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
            self._enter_under(node.targets[0].slice, node.value)
        elif isinstance(node, ast.Call) and last_name(node.func) in ("dict", "update", "partial"):
            for each in node.keywords:
                self.entries[each.arg or ""].append(each.value)

    def _enter_under(self, key: ast.expr | None, value: ast.expr) -> None:
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            self.entries[key.value].append(value)

    def _enter(self, node: Any, frame: _Frame, has_tf32: bool) -> None:
        """Read the body of the module or of one function."""
        self._frame, self._has_tf32, self._loops, self._in_class = frame, has_tf32, 0, False
        self._names: ChainMap[str, frozenset[Binding]] = ChainMap()
        self._functions, self._bound_after = 0, dict[str, int]()
        for each in ast.iter_child_nodes(node.args) if isinstance(node, FUNCTIONS) else ():
            if isinstance(each, ast.arg):
                self._bind(each.arg, each)
        self._block([node.body] if isinstance(node, ast.Lambda) else node.body)
        for name in self._names:
            self._keep(name)

    def _keep(self, name: str) -> None:
        """Add a name's present bindings to those that inner functions can see."""
        lasting = self._frame.shared.get(name, self._frame).lasting.setdefault(name, set())
        lasting |= self._names.get(name, frozenset()) - _UNBOUND

    def _bind(self, name: str, node: ast.AST) -> None:
        """Note that this node gives the name a new value."""
        if self._in_class:
            self.attributes[name].append(node)
        else:
            # A function that was defined since may have run with the value that now goes.
            if self._bound_after.get(name, self._functions) < self._functions or name in self._frame.shared:
                self._keep(name)
            self._frame.shared.get(name, self._frame).lasting.setdefault(name, set())
        self._names[name], self._bound_after[name] = frozenset([Binding(node)]), self._functions

    def _note(self, node: ast.AST, name: str) -> None:
        """Remember the bindings that a name has at this node, for `visible_at`."""
        before = self._read.get((node, name), (None, frozenset()))[1]
        found = self._names.get(name, frozenset())
        self._read[node, name] = self._frame, before | found if before else found

    def _block(self, nodes: Sequence[ast.AST]) -> None:
        before = self._has_tf32
        for node in nodes:
            self.visit(node)
        self._has_tf32 = before

    def _branch(self, *ways: tuple[Sequence[ast.AST], Known]) -> None:
        """Follow each way through a branch from the same bindings, and join what the ways leave bound."""
        outer, before, ends = self._names, self._has_tf32, []
        for nodes, known in ways:
            self._names, self._has_tf32 = outer.new_child(), before or known.has_tf32
            for name in known.not_none & outer.keys() if known.not_none else ():
                self._names[name] = frozenset(each._replace(not_none=True) for each in outer[name])
            self._block(nodes)
            if not _leaves(nodes):
                ends.append((self._names, known.has_tf32))
            else:
                for name in self._names.maps[0]:
                    self._keep(name)
        self._names = outer
        self._has_tf32 = before or (bool(ends) and all(has_tf32 for _, has_tf32 in ends))
        outer |= {
            name: frozenset(
                each._replace(has_tf32=True) if has_tf32 and each.node else each
                for names, has_tf32 in ends
                for each in names.get(name, _UNBOUND)
            )
            for name in {name for names, _ in ends for name in names.maps[0]}
        }

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._note(node, node.id)
            self.visit_Constant(node)
        else:
            self._bind(node.id, node)

    def visit_Constant(self, node: ast.expr) -> None:
        if self._has_tf32:
            self.with_tf32.add(node)

    def visit_Call(self, node: ast.Call) -> None:
        for name in self._watched:
            self._note(node, name)
        self.generic_visit(node)

    def visit_alias(self, node: ast.alias) -> None:
        self._bind(node.asname or node.name.partition(".")[0], node)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        home = self._frame.outer if isinstance(node, ast.Nonlocal) else None
        self._frame.shared |= dict.fromkeys(node.names, home or self._top)
        self.with_globals |= {self.function_of(node)} - {None}

    visit_Nonlocal = visit_Global

    def visit_Assign(self, node: ast.Assign) -> None:
        self._block([node.value, *node.targets])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._block([node.annotation, node.value, node.target] if node.value else [node.annotation])

    def visit_NamedExpr(self, node: ast.NamedExpr | ast.AugAssign) -> None:
        self._block([node.value, node.target])

    visit_AugAssign = visit_NamedExpr

    def visit_FunctionDef(self, node: Any) -> None:
        outside = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt)]
        self._block([node.args] if isinstance(node, ast.Lambda) else outside)
        if not isinstance(node, ast.Lambda):
            self._bind(node.name, node)
        self._functions += 1
        self._waiting.append((node, _Frame(self._frame), self._has_tf32))

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        before = self._names, self._in_class
        self._names, self._in_class = self._names.new_child(), True
        self.generic_visit(node)
        self._names, self._in_class = before
        self._bind(node.name, node)

    def visit_ListComp(self, node: Any) -> None:
        outer = self._names
        self._names = outer.new_child()
        for each in node.generators:
            self.visit(each.iter)
            for target in ast.walk(each.target):
                if isinstance(target, ast.Name):
                    self._names[target.id] = frozenset([Binding(target)])
            self._block(each.ifs)
        self._block([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt])
        self._names = outer

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        self.visit(node.test)
        ways = (each if isinstance(each, list) else [each] for each in (node.body, node.orelse))
        before = self._has_tf32
        self._branch(*zip(ways, facts_by_branch(node.test), strict=True))
        self._has_tf32 = self._has_tf32 if isinstance(node, ast.If) else before

    visit_IfExp = visit_If

    def visit_Try(self, node: Any) -> None:
        self._branch(([*node.body, *node.orelse], Known()), *(([each], Known()) for each in node.handlers))
        self._block(node.finalbody)

    visit_TryStar = visit_Try

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self._branch(([], Known()), *(([each], Known()) for each in node.cases))

    def visit_For(self, node: Any) -> None:
        self.visit(node.test if isinstance(node, ast.While) else node.iter)
        body = node.body if isinstance(node, ast.While) else [node.target, *node.body]
        self._loops += 1
        # A later round sees what an earlier one has bound. Inner loops are read again with the outermost.
        for _ in range(2 if self._loops == 1 else 1):
            self._branch((body, Known()), ([], Known()))
        self._loops -= 1
        self._block(node.orelse)

    visit_AsyncFor = visit_While = visit_For


def _leaves(nodes: Sequence[Any]) -> bool:
    """Return whether a block ends with `return` or `raise`."""
    if nodes and isinstance(nodes[-1], ast.ExceptHandler | ast.match_case):
        nodes = nodes[-1].body
    return bool(nodes) and isinstance(nodes[-1], ast.Return | ast.Raise)
