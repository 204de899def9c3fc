"""Bring the name given to `dotwise lint --precision` to a kernel that lacks it.

The kernel gets a parameter of that name, and each of its launches and calls an argument.

To `graft` an expression is to read it as if it were an argument of a call. A project's `ends` are what an
expression can finally be.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dotwise.tools.lint.edits import Edits
from dotwise.tools.lint.imports import CURRENT_LEVEL, constexpr_in, provide_import
from dotwise.tools.lint.operations import last_name
from dotwise.tools.lint.project import Module, Origin, Project, Use
from dotwise.tools.lint.tracer import is_jit

DEFAULT_PRECISION = '"ieee"'
"""The precision of a launch that no fix has seen, such as a user's own."""


class Blocked(Exception):
    """The reason why the precision cannot be had at a call."""


class Kernel(NamedTuple):
    """A kernel's definition, and the module that holds it."""

    module: Module
    node: ast.FunctionDef


@dataclass
class _Links:
    """The changes that it takes to give one kernel the parameter."""

    annotation: str
    calls: dict[Use, bool] = field(default_factory=dict)
    """The kernel's calls and launches, each with whether the name is then in scope there."""
    others: list[Kernel] = field(default_factory=list)
    """The kernels that must have the parameter too."""


class Parameters:
    """The planner of a new parameter, which is named as the precision and handed down from each launch."""

    def __init__(self, project: Project, expression: str, vet: Callable[[Module, ast.expr], None]) -> None:
        """Set up the changes for one expression. `vet` raises Blocked if it can have a wrong value."""
        self._project, self._expression, self._vet = project, expression, vet
        self._links: dict[Kernel, _Links | Blocked] = {}
        self._reaches: dict[Kernel, list[Kernel]] = {}

    def needed_at(self, module: Module, call: ast.Call) -> list[Kernel]:
        """Return the kernels that must get the parameter before the call can use it, or raise Blocked."""
        if not (kernel := self._lacking(module, call)):
            return []
        if kernel not in self._reaches:
            reached = [kernel]
            for each in reached:
                if isinstance(links := self._links_of(each), Blocked):
                    raise Blocked(f"{self._expression} is not defined here, and {links}")
                reached += [other for other in dict.fromkeys(links.others) if other not in reached]
            self._reaches[kernel] = reached
        return self._reaches[kernel]

    def add(self, kernel: Kernel, edits: dict[Module, Edits], may_import: bool) -> list[Module]:
        """Give a kernel the parameter, and return the files that this changes."""
        links, name = self._links[kernel], self._expression
        assert isinstance(links, _Links)
        edits[kernel.module].parameters[kernel.node.lineno] = name, links.annotation, DEFAULT_PRECISION
        for (module, call, _), in_scope in links.calls.items():
            assert isinstance(call, ast.Call)
            value = name if in_scope else DEFAULT_PRECISION
            if may_import and not in_scope:
                value = f"{provide_import(CURRENT_LEVEL, module, call, edits[module])}()"
            edits[module].keywords[module.source.end(call)] = name, value
        return [kernel.module, *(use.module for use in links.calls)]

    def _lacking(self, module: Module, call: ast.Call) -> Kernel | None:
        """Return the kernel around the call, unless the expression can be written there as it is."""
        node, function = self._at(module, call), module.bindings.function_of(call)
        for name in (each for each in ast.walk(node) if isinstance(each, ast.Name)):
            bound = [each.node for each in module.bindings.visible_at(name, name.id)]
            if None in bound:
                raise Blocked(f"{name.id} is assigned in this function, but not on every way to the call")
            if bound and (module.bindings.function_of(bound[0]) is function or self._is_global(module, name)):
                continue
            if not bound and (name.id in ("str", "int", "bool", "len") or self._is_global(module, name)):
                continue
            if name is not node:
                raise Blocked(
                    f"{name.id} is not a tl.constexpr here; only a plain name is added as a parameter"
                )
            if not (isinstance(function, ast.FunctionDef) and is_jit(function)):
                raise Blocked(f"{name.id} is not defined here, and the call is in no @triton.jit function")
            return Kernel(module, function)
        self._vet(module, node)
        return None

    def _at(self, module: Module, call: ast.Call) -> ast.expr:
        """Parse the expression, with its names bound as they are at the call."""
        node = ast.parse(self._expression, mode="eval").body
        module.bindings.graft(node, call)
        return node

    def _is_global(self, module: Module, name: ast.Name) -> bool:
        """Whether a kernel may read it from outside. Triton refuses a plain string or number."""
        bound = [each.node for each in module.bindings.visible_at(name, name.id)]
        for end in self._project.ends(Origin(module, name)):
            if end.node is None and bound and all(isinstance(each, ast.alias) for each in bound):
                continue
            made = last_name(end.node.func) if isinstance(end.node, ast.Call) else ""
            if made != "constexpr" and not isinstance(end.node, ast.Module | ast.FunctionDef | ast.ClassDef):
                return False
        return True

    def _links_of(self, kernel: Kernel) -> _Links | Blocked:
        if kernel not in self._links:
            try:
                self._links[kernel] = self._link(kernel)
            except Blocked as reason:
                self._links[kernel] = reason
        return self._links[kernel]

    def _link(self, kernel: Kernel) -> _Links:
        """Find all that must change when a kernel gains the parameter, or raise `Blocked`."""
        module, function = kernel
        name, signature = function.name, function.args
        if module.path not in self._project.paths.values():
            raise Blocked(f"{name}, which needs it too, is in {module.path}; give that file as well")
        if signature.vararg or signature.kwarg:
            raise Blocked(f"{name} takes * or **, so no parameter can go at its end")
        if any(getattr(each, "arg", None) == self._expression for each in ast.iter_child_nodes(signature)):
            raise Blocked(f"{name} shares a launch with it and has a {self._expression} of its own")
        if not (annotation := constexpr_in(module, function)):
            raise Blocked(f"the file of {name} does not import tl.constexpr before it")
        if not (uses := self._project.uses(module, function)):
            raise Blocked(f"no launch or call of {name} is in the files that were given")
        links = _Links(annotation)
        for use in uses:
            try:
                self._pass(use, links)
            except Blocked as reason:
                user = getattr(use.module.bindings.function_of(use.node), "name", "the top level")
                raise Blocked(
                    f"it cannot be passed to {name} from {user} in {use.module.path}: {reason}"
                ) from None
        return links

    def _pass(self, use: Use, links: _Links) -> None:
        """Note how one use of a kernel can pass the parameter on, or raise `Blocked`."""
        module, name = use.module, self._expression
        call: Any = use.node
        if not use.called or _is_launched_again(use):
            raise Blocked("the kernel is handed on there, not just launched")
        for callee in self._project.ends(Origin(module, call.func)):
            if isinstance(callee.node, ast.FunctionDef) and is_jit(callee.node):
                links.others.append(Kernel(callee.module, callee.node))
            elif not isinstance(callee.node, ast.Constant):
                raise Blocked("that call can go to something else too")
        if any(each.arg == name for each in call.keywords):
            raise Blocked(f"that call has a {name} already")
        function = module.bindings.function_of(call)
        if isinstance(function, ast.FunctionDef) and is_jit(function):
            links.others += filter(None, [self._lacking(module, call)])
            links.calls[use] = True
        else:
            bound = [each.node for each in module.bindings.visible_at(call, name)]
            links.calls[use] = in_scope = bool(bound) and None not in bound
            if in_scope:
                self._vet(module, self._at(module, call))


def _is_launched_again(use: Use) -> bool:
    """Return whether a launch's compiled kernel is launched again, which takes every parameter by
    position."""
    bindings = use.module.bindings
    kept = [last_name(each) for each in getattr(bindings.parents[use.node], "targets", ())]
    return isinstance(getattr(use.node, "func", None), ast.Subscript) and any(
        isinstance(grid := bindings.parents[mention], ast.Subscript)
        and getattr(bindings.parents[grid], "func", None) is grid
        for name in kept
        for mention in bindings.mentions.get(name, ())
    )
