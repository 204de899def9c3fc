"""How `dotwise lint` follows names across a user's files, and finds the uses of a function."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dotwise.tools.lint.bindings import Binding, Bindings
from dotwise.tools.lint.operations import last_name
from dotwise.tools.lint.source import Source, SourceError, as_source_errors, read_data, read_source

# These take a kernel, and give one that is launched with the same arguments.
_WRAPPERS = ("autotune", "heuristics", "wrap_triton", "capture_triton", "libentry")
_INSIDE = ("fn", "run")


@dataclass(eq=False)
class Module:
    """A file of the project. Its bindings are found when they are first needed."""

    path: str
    source: Source
    watched: Collection[str] = ()
    """The names that a fix may write, whose bindings are therefore noted at every call."""

    @cached_property
    def bindings(self) -> Bindings:
        with as_source_errors():
            return Bindings(self.source.tree, self.watched)


class Origin(NamedTuple):
    """The place that a value comes from."""

    module: Module
    node: Any
    """An expression, a parameter, a function, a class or a module. None if the source does not tell."""
    has_tf32: bool = False
    """Whether the tests on the way let only a GPU with TF32 get here."""
    not_none: bool = False
    """Whether a test on the way has ruled None out."""

    def to(self, node: Any) -> "Origin":
        return self._replace(node=node)

    def then(self, step: "Origin | Binding") -> "Origin":
        """Return the next origin, with the conditions that held on the way here."""
        module = step.module if isinstance(step, Origin) else self.module
        return Origin(module, step.node, self.has_tf32 or step.has_tf32, self.not_none or step.not_none)


class Use(NamedTuple):
    """A place where a function is called, launched or handed on."""

    module: Module
    node: ast.AST
    """A call or a launch, unless the function is handed on there."""
    called: bool


class Project:
    """The files of one run.

    Imported files are read as needed, and uses are sought in `paths` and a kernel's own file.
    """

    def __init__(self, paths: Collection[str] = (), watched: Collection[str] = ()) -> None:
        self.paths = {os.path.realpath(path): path for path in paths}
        self._watched = watched
        self._modules: dict[str, Module | None] = {}
        self._uses: dict[ast.AST, list[Use]] = {}
        self._ends: dict[Origin, set[Origin]] = {}
        self._members: dict[tuple[Module, str], list[Origin]] = {}

    def adopt(self, path: str, source: Source) -> Module:
        """Add a file that is parsed already, and return its module."""
        module = self._modules[os.path.realpath(path)] = Module(path, source, self._watched)
        return module

    def load(self, path: str | Path) -> Module | None:
        """Return a file's module, or None if it cannot be read, which is reported when that file itself is
        checked."""
        if (real := os.path.realpath(path)) not in self._modules:
            try:
                self.adopt(self.paths.get(real, str(path)), read_source(real))
            except SourceError:
                self._modules[real] = None
        return self._modules[real]

    def step(self, origin: Origin) -> Iterator[Origin]:
        """Yield what a name or an attribute was given."""
        module, node = origin.module, origin.node
        if isinstance(node, ast.Name):
            yield from self._named(origin, node.id, module.bindings.visible_at(node, node.id))
            return
        for owner in self.ends(origin.to(node.value)):
            if isinstance(owner.node, ast.Module):
                yield from map(owner.then, self._member(owner.module, node.attr))
                continue
            found = owner.module.bindings.attributes.get(node.attr, [])
            if isinstance(owner.node, ast.ClassDef):
                found = [
                    each for each in found if owner.node in owner.module.bindings.ancestors(each)
                ] or found
            elif last_name(node.value) not in ("self", "cls"):
                yield origin.to(None)
            yield from self._named(owner, "", [Binding(each) for each in found])

    def ends(self, origin: Origin) -> set[Origin]:
        """Return what an expression can be, through names, conditions, a kernel's wrappers and its grid."""
        if origin in self._ends:
            return set(self._ends[origin])
        # Filed before it is complete, so that `x = x.next` comes to an end.
        found = self._ends[origin] = set()
        seen, waiting = set(), [origin]
        while waiting:
            if (each := waiting.pop()) in seen:
                continue
            seen.add(each)
            if inner := _passed_on(each.node):
                waiting += map(each.to, inner)
            elif isinstance(each.node, ast.Name | ast.Attribute):
                waiting += self.step(each)
            else:
                found.add(each)
        return found

    def uses(self, home: Module, function: ast.FunctionDef) -> list[Use]:
        """Return the places that call, launch or hand on a function, which is defined in `home`."""
        if function not in self._uses:
            self._uses[function] = list(dict.fromkeys(self._find_uses(home, function)))
        return self._uses[function]

    def _find_uses(self, home: Module, function: ast.FunctionDef) -> Iterator[Use]:
        searches = [(module, function.name) for module in self._mentioning(home, function.name)]
        for module, name in searches:
            for node in module.bindings.mentions.get(name, ()):
                if isinstance(node, ast.alias):
                    alias = node.asname
                elif function in (each.node for each in self.ends(Origin(module, node))):
                    use, alias = _classify(module, node)
                    yield from filter(None, [use])
                else:
                    continue
                if alias:
                    local = module.bindings.function_of(node) and alias not in module.bindings.attributes
                    further = [module] if local else self._mentioning(module, alias)
                    searches += [(each, alias) for each in further if (each, alias) not in searches]

    def _mentioning(self, home: Module, name: str) -> list[Module]:
        """Return `home`, and each other file of the run in which that word occurs."""
        others = map(self.load, self._words.get(name.encode(), ()))
        return list(dict.fromkeys([home, *filter(None, others)]))

    @cached_property
    def _words(self) -> dict[bytes, list[str]]:
        """Return the run's files by the words that they hold, so that few of them need to be parsed."""
        found = defaultdict(list)
        for path in self.paths:
            try:
                # In a notebook, the n of a \n would stick to the next word.
                words = set(re.findall(rb"(?:\\[nt])?([\w\x80-\xff]+)", read_data(path)))
            except SourceError:
                continue
            for word in words:
                found[word].append(path)
        return found

    def _named(self, origin: Origin, name: str, found: Collection[Binding]) -> Iterator[Origin]:
        """Yield the origins of a name's bindings, through assignments and imports."""
        bindings = origin.module.bindings
        if not found:
            yield from self._starred(origin, name) or [origin.to(None)]
        for bound in (origin.then(each) for each in found if each.node):
            if isinstance(parent := bindings.parents[bound.node], ast.Import | ast.ImportFrom):
                yield from self._imported(bound, parent)
            else:
                is_target = isinstance(bound.node, ast.Name | ast.Attribute)
                yield bound.to(_assigned(bound.node, bindings)) if is_target else bound

    def _starred(self, origin: Origin, name: str) -> list[Origin]:
        """Return the origins that a name can have through `import *`."""
        found: list[Origin] = []
        for star in origin.module.bindings.mentions.get("*", ()) if name else ():
            statement: Any = origin.module.bindings.parents[star]
            if module := self._find(origin.module, statement.module or "", statement.level):
                found += map(origin.then, self._member(module, name))
        return [each for each in found if each.node]

    def _imported(self, origin: Origin, statement: ast.Import | ast.ImportFrom) -> Iterable[Origin]:
        """Return the origins of what an import statement binds."""
        alias, home = origin.node, origin.module
        if isinstance(statement, ast.Import):
            module = self._find(home, alias.name if alias.asname else alias.name.partition(".")[0], 0)
        else:
            package = self._find(home, name := statement.module or "", statement.level)
            if package and package is not home:
                return map(origin.then, self._member(package, alias.name))
            module = self._find(home, f"{name}.{alias.name}", statement.level)
        return [origin.then(Origin(module, module.source.tree)) if module else origin.to(None)]

    def _member(self, module: Module, name: str) -> list[Origin]:
        """Return the origins of a module's attribute, which for a package may be a submodule."""
        if (key := (module, name)) not in self._members:
            self._members[key], found = [], module.bindings.exported(name)
            inner = not found and module.path.endswith("__init__.py") and self._find(module, name, 1)
            self._members[key] = (
                [Origin(inner, inner.source.tree)]
                if inner
                else [*self._named(Origin(module, None), name, found)]
            )
        return self._members[key]

    def _find(self, home: Module, name: str, level: int) -> Module | None:
        """Find an imported module in a folder above the importing file, or else among `paths` by its
        ending."""
        folders, parts = list(Path(os.path.abspath(home.path)).parents), [x for x in name.split(".") if x]
        if not level:
            # A package's own folder is not searched, unless the file is run as a script.
            folders.sort(key=lambda folder: os.path.isfile(folder / "__init__.py"))
        endings = [Path(*parts, "__init__.py"), *([Path(*parts[:-1], f"{parts[-1]}.py")] if parts else [])]
        for folder in folders[level - 1 : level] if level else folders:
            for ending in endings:
                if os.path.isfile(folder / ending):
                    return self.load(folder / ending)
        tails = tuple(f"{os.sep}{each}" for each in endings)
        matches = [] if level else [path for path in self.paths if path.endswith(tails)]
        return self.load(matches[0]) if len(matches) == 1 else None


def _passed_on(node: Any) -> list[ast.expr]:
    """Return the parts of an expression whose value it has, or whose kernel it launches."""
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in _INSIDE):
        return [node.value]
    if isinstance(node, ast.Call) and len(node.args) == 1:
        wrapper = node.func.func if isinstance(node.func, ast.Call) else node.func
        return node.args if last_name(wrapper).endswith((*_WRAPPERS, "staticmethod")) else []
    return []


def _classify(module: Module, node: ast.AST) -> tuple[Use | None, str | None]:
    """Return what is done with a function there, or the further name that it gets."""
    parents = module.bindings.parents
    while node in _passed_on(parent := parents[node]):
        node = parent
    if isinstance(parent, ast.Call) and node is parent.func:
        return Use(module, parent, called=True), None
    targets = getattr(parent, "targets", None) or [getattr(parent, "target", None)]
    if isinstance(parent, ast.Assign | ast.AnnAssign) and len(targets) == 1 and last_name(targets[0]):
        return None, last_name(targets[0])
    # What `warmup` returns is launched with a value for every parameter, by position.
    harmless = isinstance(parent, ast.Compare | ast.Expr) or last_name(parent) not in ("", "warmup")
    return None if harmless else Use(module, node, called=False), None


def _assigned(target: ast.AST, bindings: Bindings) -> ast.expr | None:
    """Return the value that is assigned to a target, or for a loop's target all that it goes through."""
    parent = bindings.parents[target]
    if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
        return parent.value
    if isinstance(parent, ast.For | ast.comprehension):
        return parent.iter if isinstance(parent.iter, ast.Name | ast.List | ast.Tuple | ast.Set) else None
    if isinstance(parent, ast.Tuple | ast.List) and isinstance(bindings.parents[parent], ast.Assign):
        whole = _assigned(parent, bindings)
        if isinstance(whole, ast.Tuple | ast.List) and len(whole.elts) == len(parent.elts):
            return whole.elts[parent.elts.index(target)]  # type: ignore[arg-type]
    return None
