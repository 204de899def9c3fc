"""The choice of which dots `dotwise lint` changes when it fixes a file, and to what.

A site is one call of `tl.dot`. `Blocked` is raised where a call should change and cannot. DW002 is the
finding for a TF32 precision that most AMD GPUs refuse.
"""

import ast
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from dotwise.numerics.schemes import DOT_PRECISIONS, DOT_SCHEMES, LEVELS, SCHEMES
from dotwise.tools.lint.edits import DotEdit, Edits
from dotwise.tools.lint.imports import CURRENT_LEVEL, TL_DOT, import_spellings, provide_import
from dotwise.tools.lint.operations import DOT_PARAMETERS, dot_arguments
from dotwise.tools.lint.parameters import DEFAULT_PRECISION, Blocked, Kernel, Parameters
from dotwise.tools.lint.precisions import Precisions
from dotwise.tools.lint.project import Module, Project
from dotwise.tools.lint.rules import UNPORTABLE_PRECISIONS, Judge, literal, may_be_none
from dotwise.tools.lint.tracer import Site
from dotwise.tools.lint.values import FP16, FP32, FP64, INT, TypeOf

TRITONS_OWN = tuple(name for name in DOT_SCHEMES if name != "tf32rn")
UNINTERPRETED = ("bf16x3", "bf16x6")
"""The precisions that Triton compiles, and that its interpreter refuses."""

ASKS_FOR_TF32 = 'it asks for TF32; write "ieee" or "bf16x3", or let --fix turn it into tl_dot'


class Unfit(Exception):
    """The reason why a call should stay as it is, whatever its precision."""


class Note(NamedTuple):
    """A remark on one dot. If it `fails`, the dot is left unfixed and the command exits with 1."""

    site: Site
    text: str
    fails: bool


def read_precision(text: str, plain: bool) -> str:
    """Return the source text for what was given to `--precision`.

    A shell strips the quotes of a scheme's name.
    """
    names, callee = (TRITONS_OWN, "tl.dot") if plain else (DOT_PRECISIONS, "tl_dot")
    advice = f"give one of {', '.join(names)}, or an expression such as PRECISION"
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise ValueError(f"--precision {text!r} is not Python; {advice}") from None
    name = node.id if isinstance(node, ast.Name) else literal(node)
    if isinstance(name, str) and name in names:
        return f'"{name}"'
    reserved = isinstance(name, str) and (name in SCHEMES or name in LEVELS)
    if reserved or not isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.IfExp | ast.Call):
        raise ValueError(f"--precision {text!r} is no precision of {callee}; {advice}")
    if isinstance(node, ast.Name):
        return node.id
    return ast.unparse(node) if "#" in text or "\n" in text else text.strip()


class Plan:
    """A fix's edits in all the files of one run, since a kernel and its launch may be in two."""

    def __init__(self, paths: list[str], precision: str | None, plain: bool, strict: Container[str]) -> None:
        """Start a plan. A `plain` fix is for the findings alone, and keeps `tl.dot`.

        `strict` holds the paths whose findings are those of `--strict`.
        """
        self.edits: dict[Module, Edits] = defaultdict(Edits)
        self.notes: dict[Module, list[Note]] = defaultdict(list)
        self.linked: list[list[Module]] = []
        """Files whose changes need each other."""
        self._precision = precision or (DEFAULT_PRECISION if plain else "")
        self._plain = plain
        self._strict = strict
        names = [each.id for each in ast.walk(ast.parse(self._precision)) if isinstance(each, ast.Name)]
        self.project = Project(paths, [*names, *import_spellings(TL_DOT), *import_spellings(CURRENT_LEVEL)])
        self._precisions = Precisions(self.project)
        self._parameters = Parameters(self.project, self._precision, self._vet)
        self._served: dict[Kernel, list[Module]] = {}
        self._started: set[Kernel] = set()
        self._has_warned = False

    def add(self, module: Module) -> None:
        """Plan the edits of one file's dots, with a note for each that is left as it is."""
        judge = Judge(module.path, module.source)
        for site in module.source.sites:
            try:
                if self._plain and (verdict := judge.reported(site, module.path in self._strict)):
                    self._state(module, site, verdict.code)
                elif not self._plain and not judge.is_silenced(site):
                    self._convert(module, site)
            except (Unfit, Blocked) as reason:
                self.notes[module].append(Note(site, f"not fixed: {reason}", isinstance(reason, Blocked)))

    def _state(self, module: Module, site: Site, code: str) -> None:
        """Plan a precision for a `tl.dot` that has the finding `code`, or raise with the reason against
        it."""
        given = dot_arguments(site.call)
        allowed = literal(given.get("allow_tf32"))
        if code == "DW002" or allowed:
            raise Blocked(ASKS_FOR_TF32)
        _check_arguments(site, given)
        if "input_precision" in given:
            raise Blocked("its precision may be None; give that name a value instead")
        precision = self._supply(module, site) if allowed is None else DEFAULT_PRECISION
        self.edits[module].dots[module.source.end(site.call)] = DotEdit(name=None, precision=precision)
        if precision.strip('"') in UNPORTABLE_PRECISIONS:
            self.notes[module].append(
                Note(site, f"{precision} was asked for, and is a finding too", fails=False)
            )
        if precision.strip('"') in UNINTERPRETED and not self._has_warned:
            self._has_warned = True
            words = (
                f"TRITON_INTERPRET=1 refuses {precision}; pytest --dotwise-target runs it, and so does tl_dot"
            )
            self.notes[module].append(Note(site, words, fails=False))

    def _convert(self, module: Module, site: Site) -> None:
        """Plan the change of one `tl.dot` into `tl_dot`, or raise `Unfit` with the reason against it."""
        given = dot_arguments(site.call)
        stated, allowed = given.get("input_precision"), given.get("allow_tf32")
        if not (stated or allowed or self._precision):
            return
        _check_arguments(site, given)
        _check_sums(site, given)
        if 0 in site.imports:
            raise Unfit("tl is not imported in this file, so the import of tl_dot has no place")
        precision, condition = None, False
        if stated and allowed:
            raise Unfit("it has both input_precision and allow_tf32")
        if stated and isinstance(name := literal(stated), str) and name.lower() in DOT_SCHEMES:
            precision = None if name in DOT_SCHEMES else f'"{name.lower()}"'
        elif stated:
            self._vet(module, stated)
        elif allowed:
            precision = '"tf32"' if literal(allowed) else '"ieee"'
            condition = isinstance(literal(allowed), ast.AST)
        else:
            precision = self._supply(module, site)
        callee = provide_import(TL_DOT, module, site.call, self.edits[module], site.imports)
        self.edits[module].dots[module.source.end(site.call)] = DotEdit(callee, precision, condition)

    def _supply(self, module: Module, site: Site) -> str:
        """Bring the command line's precision into the call's scope, and return it."""
        kernels = self._parameters.needed_at(module, site.call)
        if kernels and kernels[0] not in self._started:
            self._started.add(kernels[0])
            for each in set(kernels) - self._served.keys():
                self._served[each] = self._parameters.add(each, self.edits, not self._plain)
            self.linked.append([file for each in kernels for file in self._served[each]])
        return self._precision

    def _vet(self, module: Module, precision: ast.expr) -> None:
        """Raise `Blocked` if the expression can have a value that is no precision of the new call."""
        choices = self._precisions.of(module, precision)
        if may_be_none(choices):
            raise Blocked(
                f"its precision may be None, which {'states none' if self._plain else 'tl_dot refuses'}"
            )
        for value in sorted((each.value for each in choices), key=repr):
            # Other backends give tl.dot precisions of their own.
            own = isinstance(value, str) and value not in {*SCHEMES, *LEVELS} - {*TRITONS_OWN}
            if not (own if self._plain else value in DOT_PRECISIONS):
                raise Blocked(f"{'tl.dot' if self._plain else 'tl_dot'} has no precision {value!r}")


def _check_arguments(site: Site, given: dict[str, ast.expr]) -> None:
    """Raise `Unfit` unless the call's arguments are plainly those of `tl.dot`."""
    if site.unpacks:
        raise Unfit("its arguments are unpacked")
    if len(site.call.args) > len(DOT_PARAMETERS) or not {"input", "other"} <= set(given) <= set(
        DOT_PARAMETERS
    ):
        raise Unfit("these are not the arguments of tl.dot")


def _check_sums(site: Site, given: dict[str, ast.expr]) -> None:
    """Raise Unfit for a call whose sums `tl_dot` would compute in another way."""
    if "max_num_imprecise_acc" in given:
        raise Unfit("tl_dot has no max_num_imprecise_acc")
    out_dtype = site.arguments.get(DOT_PARAMETERS.index("out_dtype"), "out_dtype")
    if "out_dtype" in given and not (out_dtype and out_dtype <= {TypeOf(FP32), TypeOf(FP64), TypeOf(INT)}):
        raise Unfit("its out_dtype may be float16, in which tl.dot sums and tl_dot does not")
    if FP16 in (site.arguments.get(DOT_PARAMETERS.index("acc"), "acc") or ()):
        raise Unfit("its acc may be float16, in which tl.dot sums and tl_dot does not")
