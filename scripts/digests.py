"""The parts of dotwise that are tested on a GPU, and a digest of all the code that each one runs.

A part's code is its own folder and whatever that imports. Comments, docstrings, layout and the names of local
variables are left out. Only the standard library is used, and every version of Python gives the same digest.
"""

import ast
import hashlib
import runpy
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).resolve().parents[1] / "src"


class Part(NamedTuple):
    package: str
    tests: tuple[str, ...]
    """The path prefixes of the part's tests."""


FOLDERS = runpy.run_path(str(SOURCE / "dotwise" / "ops" / "names.py"))["FOLDERS"]
OTHER_TESTS = {"matmul": ("tests/runtime/",), "attention": ("tests/override/test_attention",)}

PARTS = {
    **{
        name: Part(f"dotwise.ops.{folder}", (f"tests/ops/{folder}/", *OTHER_TESTS.get(name, ())))
        for name, folder in FOLDERS.items()
    },
    "tl_dot": Part("dotwise.language", ("tests/language/", "tests/emulate/")),
    "drop-in": Part("dotwise.override", ("tests/",)),
}
"""A test belongs to the first part that claims it."""

APART = ("dotwise",)
"""Modules whose imports are not followed, since they only list the public names."""

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def part_of(test: str) -> str:
    return next(name for name, part in PARTS.items() if test.startswith(part.tests))


def digest(part: str) -> str:
    found = hashlib.sha256()
    for name in sorted(modules_of(part) - {"dotwise"}):
        found.update(f"{name}\0{_spelt(_path(name).read_bytes())}\0".encode())
    return found.hexdigest()


def modules_of(part: str) -> set[str]:
    folder = SOURCE.joinpath(*PARTS[part].package.split("."))
    paths = (path.relative_to(SOURCE).with_suffix("") for path in folder.rglob("*.py"))
    waiting, found = [".".join(path.parts).removesuffix(".__init__") for path in paths], set()
    while waiting:
        if (name := waiting.pop()) not in found and (path := _path(name)):
            found.add(name)
            waiting += [
                name.rpartition(".")[0],
                *(() if name in APART else _imports(path.relative_to(SOURCE), path.read_bytes())),
            ]
    return found


def _path(name: str) -> Path | None:
    if name.partition(".")[0] != "dotwise":
        return None
    base = SOURCE.joinpath(*name.split("."))
    return next(filter(Path.is_file, (base / "__init__.py", base.with_suffix(".py"))), None)


@cache
def _tree(source: bytes) -> ast.Module:
    return ast.parse(source)


@cache
def _imports(path: Path, source: bytes) -> list[str]:
    """List what a module may import, inside its functions too. Some of the names are not modules."""
    found = []
    for node in ast.walk(_tree(source)):
        if isinstance(node, ast.Import):
            found += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = path.parts[: -node.level or 0]
            module = ".".join(filter(None, (*package, node.module)))
            found += [module, *(f"{module}.{each.name}" for each in node.names)]
    return found


@cache
def _spelt(source: bytes) -> str:
    return " ".join(_spell(_tree(source), {}))


def _spell(node: object, local: dict[str, str]) -> Iterator[str]:
    """Serialise a syntax tree, with each local variable replaced by its number in `local`."""
    if isinstance(node, list):
        yield from (word for each in node for word in _spell(each, local))
    elif isinstance(node, ast.Constant):
        yield ascii(node.value)
    elif isinstance(node, ast.Name):
        yield local.get(node.id, node.id)
    elif not isinstance(node, ast.AST):
        yield ascii(node)
    else:
        if isinstance(node, _FUNCTIONS + _COMPREHENSIONS):
            local = local | {name: f"#{len(local) + i}" for i, name in enumerate(_variables(node, local))}
        yield f"{type(node).__name__}("
        for field, value in ast.iter_fields(node):
            # Versions of Python differ in their empty fields, and in the empty parts of an f-string.
            kept = (
                [each for each in value if not _says_nothing(each, node)]
                if isinstance(value, list)
                else value
            )
            if kept not in (None, []):
                yield f"{field}="
                yield from _spell(kept, local)
        yield ")"


def _says_nothing(node: object, parent: ast.AST) -> bool:
    if isinstance(parent, ast.JoinedStr):
        return isinstance(node, ast.Constant) and node.value == ""
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)


def _variables(scope: ast.AST, outer: dict[str, str]) -> list[str]:
    """List the names that only this scope's assignments bind. Callers can name a parameter, so it stays."""
    inside, bound, waiting = list(ast.walk(scope)), [], [scope]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.append(node.id)
        elif node is scope or not isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.Lambda, ast.ClassDef)):
            waiting += ast.iter_child_nodes(node)
    fixed = {getattr(node, field, None) for node in inside for field in ("name", "asname")}
    fixed |= {node.arg for node in inside if isinstance(node, ast.arg)}
    fixed |= {x for node in inside if isinstance(node, ast.Global | ast.Nonlocal) for x in node.names}
    return [name for name in dict.fromkeys(bound) if name not in fixed and name not in outer]
