"""The rules for which dots are reported.

A site is one call of `tl.dot`, whose `arguments` are found by position or by name. It `unpacks` if * or **
hides some of them. It is `open` if its operands are float32 whenever the caller's tensors are, and `float32`
if they can be float32 no matter what the caller passes.

A choice is one value that its precision can have, with `has_tf32` if only a GPU with TF32 gets that value.
"""

import ast
from typing import NamedTuple

from dotwise.tools.lint.operations import dot_arguments, last_name
from dotwise.tools.lint.precisions import Choice, Precisions
from dotwise.tools.lint.project import Module, Project
from dotwise.tools.lint.source import Position, Source, as_source_errors
from dotwise.tools.lint.tracer import Site
from dotwise.tools.lint.unchecked import find_unchecked

UNPORTABLE_PRECISIONS = ("tf32", "tf32x3")

MESSAGES = {
    "DW001": "tl.dot of float32 states no precision, so it runs in TF32 on NVIDIA and MI300 GPUs",
    "DW002": 'tl.dot with "{}" does not compile on most AMD GPUs, where tl_dot steps up',
    "DW003": "tl.dot states no precision, so it runs in TF32 if the caller passes float32",
    "DW004": "tl.dot's precision rests on {}, which TRITON_F32_DEFAULT overrides",
    "DW005": "not checked: {}",
}


class Finding(NamedTuple):
    """A reported dot: its place, its code such as DW001, and the message."""

    path: str
    position: Position
    code: str
    message: str


class Verdict(NamedTuple):
    """The rule that a dot breaks, with a word for the rule's message. The code is empty if it breaks none."""

    code: str = ""
    detail: str = ""
    strict: bool = False
    """Whether only `--strict` reports it."""


class Judge:
    """The judge of one file.

    It looks at no caller in another, so a file's findings are the same in any run.
    """

    def __init__(self, path: str, source: Source) -> None:
        self._precisions = Precisions(Project())
        self._module: Module = self._precisions.project.adopt(path, source)

    def verdict(self, site: Site) -> Verdict:
        """Return the rule that a dot breaks, if any, and whether only `--strict` reports it."""
        given = dot_arguments(site.call)
        precision = given.get("input_precision")
        choices = self._precisions.of(self._module, precision)
        unportable = [each for each in choices if str(each.value).lower() in UNPORTABLE_PRECISIONS]
        worst = min(unportable, key=lambda each: each[::-1], default=None)
        if worst and (not worst.has_tf32 or isinstance(literal(precision), str)):
            return Verdict("DW002", str(worst.value))
        if worst:
            return Verdict("DW002", str(worst.value), strict=True)
        if not site.open:
            return Verdict()
        if site.unpacks:
            return Verdict("" if precision else "DW003", strict=True)
        if "allow_tf32" in given and not precision:
            return Verdict("DW004", "allow_tf32", strict=True)
        written = site.arguments.get(3, "input_precision") or site.arguments.get(4, "allow_tf32")
        if may_be_none(choices) or (written and not precision):
            return Verdict("DW004", "None", strict=True)
        if precision:
            return Verdict()
        return Verdict("DW001") if site.float32 else Verdict("DW003", strict=True)

    def reported(self, site: Site, strict: bool) -> Verdict | None:
        """Return a dot's verdict if this run reports it and no comment silences it, or else None."""
        found = self.verdict(site)
        if not found.code or (found.strict and not strict):
            return None
        return None if self._module.source.comments.silence(site.call.lineno, [found.code]) else found

    def is_silenced(self, site: Site) -> bool:
        """Return whether a comment silences the dot.

        Any of our codes does if it has no finding, which keeps `--fix` off.
        """
        own = self.verdict(site)
        codes = [own.code] if own.code and not (own.strict and own.code == "DW002") else MESSAGES
        return self._module.source.comments.silence(site.call.lineno, codes)


@as_source_errors()
def check_lines(path: str, source: Source, strict: bool) -> tuple[list[tuple[int, Finding]], int]:
    """Return each finding with its line in the source's text, which in a notebook runs on through the cells.

    The number that follows counts the DW003 dots that are left out since the check is not strict.
    """
    judge = Judge(path, source)
    verdicts = [
        (site.call, verdict) for site in source.sites if (verdict := judge.reported(site, strict=True))
    ]
    unlisted = sum(verdict.code == "DW003" and not strict for _, verdict in verdicts)
    found = [
        (call.lineno, call.col_offset, verdict.code, verdict.detail)
        for call, verdict in verdicts
        if strict or not verdict.strict
    ]
    found += [
        (line, offset, "DW005", reason)
        for line, offset, reason in find_unchecked(source)
        if not source.comments.silence(line, ["DW005"])
    ]
    return [
        (line, Finding(path, source.position(line, offset), code, MESSAGES[code].format(detail)))
        for line, offset, code, detail in sorted(found)
    ], unlisted


def literal(node: ast.expr | None) -> object:
    """Return the constant that is written there, also inside `tl.constexpr(...)`; or else the node itself."""
    if isinstance(node, ast.Call) and len(node.args) == 1 and last_name(node.func) == "constexpr":
        node = node.args[0]
    return node.value if isinstance(node, ast.Constant) else node


def may_be_none(choices: frozenset[Choice]) -> bool:
    """Return whether None, which states no precision, is among the choices."""
    return any(each.value is None for each in choices)
