"""Which dots `--fix` turns into `tl_dot`, and with which precision. `rewrite` then edits the source."""

import ast
from typing import NamedTuple

from dotwise.numerics.schemes import DOT_SCHEMES, LEVELS, SCHEMES
from dotwise.tools.lint.operations import DOT_PARAMETERS, dot_arguments
from dotwise.tools.lint.rules import is_silenced, literal, may_be_none
from dotwise.tools.lint.source import Source
from dotwise.tools.lint.tracer import Site
from dotwise.tools.lint.values import FP32, FP64, INT, Imported, TypeOf

MODULE, NAME = "dotwise.language", "tl_dot"
SPARE_NAME = "dotwise_tl_dot"


class Fix(NamedTuple):
    site: Site
    name: str
    """Of `tl_dot` at that place."""
    imported: bool
    precision: str | None
    """Source text. None if the call has one that stays."""
    condition: bool = False
    """Whether `allow_tf32` chooses between that and "ieee"."""


class Note(NamedTuple):
    site: Site
    text: str


def read_precision(text: str) -> str:
    """The source text for what was given to `--precision`. A shell strips the quotes of a scheme's name."""
    advice = f"give one of {', '.join(DOT_SCHEMES)}, or an expression such as PRECISION"
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise ValueError(f"--precision {text!r} is not Python; {advice}") from None
    name = node.id if isinstance(node, ast.Name) else literal(node)
    if isinstance(name, str) and name in DOT_SCHEMES:
        return f'"{name}"'
    reserved = isinstance(name, str) and (name in SCHEMES or name in LEVELS)
    if reserved or not isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.IfExp | ast.Call):
        raise ValueError(f"--precision {text!r} is no precision of tl_dot; {advice}")
    return ast.unparse(node) if "#" in text or "\n" in text else text.strip()


def plan_fixes(source: Source, precision: str | None) -> tuple[list[Fix], list[Note]]:
    fixes, notes = [], []
    needed = {each.id for each in ast.walk(ast.parse(precision or "")) if isinstance(each, ast.Name)}
    for site in source.sites:
        given = dot_arguments(site.call)
        bare = "input_precision" not in given and "allow_tf32" not in given
        if (bare and precision is None) or is_silenced(source, site):
            continue
        if obstacle := _obstacle(site, given):
            notes.append(Note(site, f"not fixed: {obstacle}"))
            continue
        fixes.append(Fix(site, *_name(site), *((precision, False) if bare else _stated(given))))
        if bare and (missing := sorted(name for name in needed if site.scope.find(name) is None)):
            notes.append(Note(site, f"{missing[0]} is not defined here; add it as a tl.constexpr parameter"))
    return fixes, notes


def _stated(given: dict[str, ast.expr]) -> tuple[str | None, bool]:
    if "input_precision" in given:
        name = literal(given["input_precision"])
        return f'"{name.lower()}"' if isinstance(name, str) and name not in DOT_SCHEMES else None, False
    allowed = literal(given["allow_tf32"])
    return '"tf32"' if allowed else '"ieee"', isinstance(allowed, ast.AST)


def _obstacle(site: Site, given: dict[str, ast.expr]) -> str | None:
    """What would make `tl_dot` fail, or compute something else."""
    call, precision = site.call, literal(given.get("input_precision"))
    if site.unpacks:
        return "its arguments are unpacked"
    if len(call.args) > len(DOT_PARAMETERS) or not {"input", "other"} <= set(given) <= set(DOT_PARAMETERS):
        return "these are not the arguments of tl.dot"
    if "max_num_imprecise_acc" in given:
        return "tl_dot has no max_num_imprecise_acc"
    out_dtype = site.arguments.get(DOT_PARAMETERS.index("out_dtype"), "out_dtype")
    if "out_dtype" in given and not (out_dtype and out_dtype <= {TypeOf(FP32), TypeOf(FP64), TypeOf(INT)}):
        return "its out_dtype may be float16, in which tl.dot sums and tl_dot does not"
    if "input_precision" not in given:
        return None
    if "allow_tf32" in given:
        return "it has both input_precision and allow_tf32"
    if may_be_none(site):
        return "its precision may be None, which tl_dot refuses"
    if not isinstance(precision, ast.AST) and str(precision).lower() not in DOT_SCHEMES:
        return f"tl_dot has no precision {precision!r}"
    return None


def _name(site: Site) -> tuple[str, bool]:
    """`tl_dot` unless that means something else there, and whether it is imported already."""
    for name in (NAME, SPARE_NAME):
        if (value := site.scope.find(name)) is None:
            return name, False
        if all(isinstance(each, Imported) and each.name == f"{MODULE}.{NAME}" for each in value):
            return name, True
    return SPARE_NAME, False
