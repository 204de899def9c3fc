"""Which dots are reported."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from dotwise.tools.lint.operations import dot_arguments
from dotwise.tools.lint.source import Source
from dotwise.tools.lint.tracer import Site
from dotwise.tools.lint.values import NONE

UNPORTABLE = ("tf32", "tf32x3")

MESSAGES = {
    "DW001": "tl.dot of float32 states no precision, so it runs in TF32 on NVIDIA and MI300 GPUs",
    "DW002": 'tl.dot with "{}" does not compile on most AMD GPUs, where tl_dot steps up',
    "DW003": "tl.dot states no precision, so it runs in TF32 if the caller passes float32",
    "DW004": "tl.dot's precision rests on {}, which TRITON_F32_DEFAULT overrides",
}
STRICT = ("DW003", "DW004")


class Finding(NamedTuple):
    path: str
    line: int
    column: int
    code: str
    message: str


def check(path: str, source: Source, strict: bool) -> Iterator[Finding]:
    for site in source.sites:
        code, detail = _judge(site)
        if code and (strict or code not in STRICT) and not _silences(source, site, {code}):
            yield Finding(path, *source.start(site.call), code, MESSAGES[code].format(detail))


def is_silenced(source: Source, site: Site) -> bool:
    """A dot that has no finding is silenced by any of our codes, which keeps `--fix` off it."""
    own = _judge(site)[0]
    return _silences(source, site, {own} if own else set(MESSAGES))


def _silences(source: Source, site: Site, codes: set[str]) -> bool:
    named = source.silenced(site.call.lineno)
    return named is None or not named.isdisjoint(codes)


def literal(node: ast.expr | None) -> object:
    """The constant that is written there, also inside `tl.constexpr(...)`; or else the node itself."""
    if isinstance(node, ast.Call) and len(node.args) == 1 and ast.unparse(node.func).endswith("constexpr"):
        node = node.args[0]
    return node.value if isinstance(node, ast.Constant) else node


def may_be_none(site: Site) -> bool:
    """Whether the source shows a way for the precision that is passed to be None."""
    return NONE in (site.arguments.get(3, "input_precision") or ())


def _judge(site: Site) -> tuple[str, str]:
    given = dot_arguments(site.call)
    precision = literal(given.get("input_precision"))
    if isinstance(precision, str) and precision.lower() in UNPORTABLE:
        return "DW002", precision
    if not site.open:
        return "", ""
    if site.unpacks:
        return ("" if "input_precision" in given else "DW003"), ""
    if "allow_tf32" in given and "input_precision" not in given:
        return "DW004", "allow_tf32"
    if may_be_none(site) or ("input_precision" not in given and site.arguments.get(4, "allow_tf32")):
        return "DW004", "None"
    if "input_precision" in given:
        return "", ""
    return ("DW001" if site.float32 else "DW003"), ""
