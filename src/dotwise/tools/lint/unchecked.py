"""Products that end as a `tl.dot`, in code that `lint` cannot follow, such as a string or a Helion kernel.

A notebook's `foreign` lines are those that a magic hands to another program.
"""

import ast
import re
from collections.abc import Iterator

from dotwise.tools.lint.operations import last_name
from dotwise.tools.lint.source import Source

_DOT = re.compile(r"\b(tl|language)\.dot\(")
_STATEMENT = re.compile(r"^\s*(def |return |tl\.store\(|[\w{}, ]{1,80}[-+*]?= )", re.MULTILINE)
_HELION_PRODUCTS = ("dot", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum")

_IN_A_STRING = "this string holds a kernel with a tl.dot; dotwise inspect shows what it compiles to"
_IN_A_CELL = "the magic of this cell runs its tl.dot outside the notebook's Python"
_IN_HELION = 'Helion multiplies float32 in TF32 unless its kernel has dot_precision="ieee"'


def find_unchecked(source: Source) -> Iterator[tuple[int, int, str]]:
    """Yield the line, the parser's offset and the reason of each such product."""
    for line, text in source.notebook.foreign if source.notebook else ():
        if _DOT.search(text):
            yield line, 0, _IN_A_CELL
    # Most files have no more of these than calls, and need no further look.
    if len(_DOT.findall(source.text)) > sum(map(_is_spelled_so, (site.call for site in source.sites))):
        yield from ((node.lineno, node.col_offset, _IN_A_STRING) for node in _strings(source.tree))
    if "helion" in source.text:
        yield from ((node.lineno, node.col_offset, _IN_HELION) for node in _helion_products(source.tree))


def _is_spelled_so(call: ast.Call) -> bool:
    """Return whether a dot is written as `tl.dot(` or `language.dot(`."""
    return bool(_DOT.search(f"{ast.unparse(call.func)}("))


def _strings(tree: ast.Module) -> Iterator[ast.expr]:
    """Yield the strings that hold a kernel's source with a dot in it. Docstrings are passed over."""
    waiting: list[ast.AST] = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Constant | ast.JoinedStr):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = "".join(str(each.value) if isinstance(each, ast.Constant) else "x" for each in parts)
            if _DOT.search(text) and _STATEMENT.search(text):
                yield node
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            waiting += ast.iter_child_nodes(node)


def _helion_products(tree: ast.Module) -> set[ast.expr]:
    """Return the products that Helion compiles, but for those in a kernel that asks for "ieee"."""
    nodes, names = list(ast.walk(tree)), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (getattr(node, "module", None) or alias.name).partition(".")[0] == "helion":
                names.add(alias.asname or alias.name.partition(".")[0])

    def is_helions(node: ast.expr) -> bool:
        return re.split(r"[.(]", ast.unparse(node))[0] in names

    found = {each for each in _products(tree) if is_helions(getattr(each, "func", each))}
    for node in nodes:
        for decorator in filter(is_helions, getattr(node, "decorator_list", ())):
            exact = "dot_precision='ieee'" in ast.unparse(decorator)
            (found.difference_update if exact else found.update)(_products(node))
    return found


def _products(tree: ast.AST) -> Iterator[ast.expr]:
    """Yield each `@`, and each call of a product that Helion turns into a `tl.dot`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            if last_name(node.func) in _HELION_PRODUCTS:
                yield node
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            yield node
