"""The imports that `dotwise lint --fix` adds to a user's file, and the names by which its edits refer to
them.

An argument called `whole` is a full dotted name, such as `dotwise.language.tl_dot`.
"""

import ast
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from dotwise.tools.lint.edits import Edits
from dotwise.tools.lint.operations import last_name
from dotwise.tools.lint.project import Module
from dotwise.tools.lint.values import TRITON_LANGUAGE

TL_DOT, CURRENT_LEVEL = "dotwise.language.tl_dot", "dotwise.current_level"


def import_spellings(whole: str) -> tuple[str, str]:
    """Return an import's own name, and the name that it gets where that means something else."""
    name = whole.rpartition(".")[2]
    return name, f"dotwise_{name}"


def provide_import(
    whole: str, module: Module, call: ast.Call, edits: Edits, after: Iterable[int] = ()
) -> str:
    """Return the name by which the call can refer to `whole`, and plan its import if the file has none.

    The import goes after each line in `after`, so it runs under the same conditions as the imports there.
    """
    for name in import_spellings(whole):
        bound = [each.node for each in module.bindings.visible_at(call, name)]
        if all(_imported_name(module, each) == whole for each in bound):
            break
    else:
        bound = []
    package, _, own = whole.rpartition(".")
    statement = f"from {package} import {own}" + f" as {name}" * (name != own)
    for line in () if bound else list(after) or [_first_import(module, call)]:
        edits.statements.setdefault(line, set()).add(statement)
        if _is_shared(module, call, line):
            edits.statements[line].add(f"global {name}")
    return name


def constexpr_in(module: Module, function: ast.FunctionDef) -> str | None:
    """Return how `tl.constexpr` is spelled in that function's signature."""
    for annotation in (parameter.annotation for parameter in function.args.args):
        if annotation and last_name(annotation) == "constexpr":
            return ast.unparse(annotation)
    around = {None, *module.bindings.ancestors(function)}
    found = []
    for name in ("constexpr", TRITON_LANGUAGE, "language", "tl", "triton"):
        for alias in module.bindings.mentions.get(name, ()):
            home = module.bindings.function_of(alias)
            if isinstance(alias, ast.alias) and alias.lineno < function.lineno and home in around:
                whole = TRITON_LANGUAGE if name == "tl" else _imported_name(module, alias)
                if f"{TRITON_LANGUAGE}.constexpr".startswith(whole):
                    found.append((alias.asname or name) + f"{TRITON_LANGUAGE}.constexpr".removeprefix(whole))
    for each in function.decorator_list:
        if last_name(callee := getattr(each, "func", each)) == "jit" and isinstance(callee, ast.Attribute):
            found += ["triton.language.constexpr"] * (last_name(callee.value) == "triton")
    return found[0] if found else None


def _imported_name(module: Module, node: ast.AST | None) -> str:
    """Return the full dotted name that an import binds, or "" for any other node."""
    if not isinstance(node, ast.alias):
        return ""
    package = getattr(module.bindings.parents[node], "module", None)
    return f"{package}.{node.name}" if package else node.name


def _first_import(module: Module, call: ast.Call) -> int:
    """Return the line of an import that has surely run by then, or else of the statement before."""
    path: list[Any] = [call, *module.bindings.ancestors(call)][::-1]
    for outer, inner in pairwise(path):
        body = getattr(outer, "body", None)
        if isinstance(body, list) and inner in body and not isinstance(outer, ast.ClassDef):
            for each in body[: body.index(inner)]:
                if isinstance(each, ast.Import | ast.ImportFrom):
                    return each.lineno
    return path[0].body[max(path[0].body.index(path[1]) - 1, 0)].lineno


def _is_shared(module: Module, call: ast.Call, line: int) -> bool:
    """Whether the line is in another function, which hands `tl` on as a global."""
    around = set(module.bindings.ancestors(call))
    return any(
        function not in around and function.lineno < line <= function.end_lineno
        for function in module.bindings.with_globals
    )
