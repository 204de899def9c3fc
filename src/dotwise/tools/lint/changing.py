"""Carry out `dotwise lint`'s fixes: draft each file, write those that belong together, and check again.

An `Outcome` holds one file's findings, notes and errors. A `plain` fix states a precision in the reported
calls, and keeps `tl.dot`.

An outcome's `unlisted` dots are those that only a strict check reports. It is `unfinished` if a fix had to
leave a call.
"""

from collections.abc import Iterable
from typing import NamedTuple

from dotwise.tools.lint.checking import Options, Outcome, check_files, map_over_cores, without_collecting
from dotwise.tools.lint.edits import Edits
from dotwise.tools.lint.fixes import ASKS_FOR_TF32, Plan
from dotwise.tools.lint.project import Module
from dotwise.tools.lint.rules import Finding, check_lines
from dotwise.tools.lint.source import Position, SourceError, as_source_errors, parse_source, read_source
from dotwise.tools.lint.writing import Change, Unwritten, diff, replace_files


class _Draft(NamedTuple):
    """A file's new contents, which are not written yet, and the number of places that have changed."""

    change: Change
    changed: int
    starts: list[Position]
    """The positions of the dots that are left in the file."""


def change_files(outcomes: list[Outcome], options: Options) -> None:
    """Fix or silence the files' findings, and bring each outcome up to date."""
    by_path = {each.path: each for each in outcomes}
    with without_collecting():
        written = _silence(by_path, options) if options.change == "add-noqa" else _fix(by_path, options)
    for again in check_files([] if options.diff else [(path, by_path[path].strict) for path in written]):
        by_path[again.path].findings, by_path[again.path].unlisted = again.findings, again.unlisted
    if options.change == "fix-findings" and not options.diff:
        for outcome in outcomes:
            explained = {each.position for each in outcome.notes}
            outcome.notes += [
                each._replace(code="note:", message=f"not fixed: {_WHY_LEFT[each.code]}")
                for each in outcome.findings
                if each.position not in explained and each.code in _WHY_LEFT and not outcome.errors
            ]


_WHY_LEFT = {"DW002": ASKS_FOR_TF32, "DW005": "it is not checked; see to it, and add # noqa: DW005"}


def _silence(outcomes: dict[str, Outcome], options: Options) -> list[str]:
    """Add noqa comments to the files that have findings, and return the paths that have changed."""
    paths = [path for path, outcome in outcomes.items() if outcome.findings]
    drafts = map_over_cores(_draft_comments, [(path, outcomes[path].strict) for path in paths])
    return [
        path for path, draft in zip(paths, drafts, strict=True) if _commit({path: draft}, outcomes, options)
    ]


def _draft_comments(file: tuple[str, bool]) -> _Draft | str:
    """Draft a file with a noqa comment for each finding, or return why that cannot be done."""
    path, strict = file
    try:
        source = read_source(path)
        wanted = [(line, finding.code) for line, finding in check_lines(path, source, strict)[0]]
        new = source.with_code(source.comments.adding(source.code, wanted))
        if check_lines(path, parse_source(new, path), strict)[0]:
            return "a comment cannot stand where its finding is"
    except SourceError as error:
        return str(error)
    return _Draft(Change(path, source.data, new), len(wanted), [])


def _fix(outcomes: dict[str, Outcome], options: Options) -> list[str]:
    """Plan the fixes of all checked files together, since one file's fix may need a change in another."""
    plain = options.change == "fix-findings"
    strict = {path for path, each in outcomes.items() if each.strict}
    plan = Plan([path for path, each in outcomes.items() if each.checked], options.precision, plain, strict)
    for outcome in outcomes.values():
        if (outcome.findings if plain else outcome.dots) and (module := plan.project.load(outcome.path)):
            try:
                with as_source_errors():
                    plan.add(module)
            except SourceError as error:
                outcome.fail(SourceError(f"is not wholly fixed: it, or a file that uses it, {error}"))

    edited = [module for module, edits in plan.edits.items() if edits]
    jobs = [(module.path, module.source.data, plan.edits[module]) for module in edited]
    drafts = dict(zip(edited, map_over_cores(_draft, jobs, least=3), strict=True))
    written = []
    for group in _groups(edited, plan.linked):
        written += _commit({module.path: drafts[module] for module in group}, outcomes, options)

    for module, notes in plan.notes.items():
        source, outcome, draft = module.source, outcomes[module.path], drafts.get(module)
        places = {site.call: source.start(site.call) for site in source.sites}
        if isinstance(draft, _Draft) and module.path in written and not options.diff:
            left = (call for call in places if plain or source.end(call) not in plan.edits[module].dots)
            places = dict(zip(left, draft.starts, strict=True))
        outcome.notes = [Finding(module.path, places[note.site.call], "note:", note.text) for note in notes]
        outcome.unfinished = any(note.fails for note in notes)
    return written


def _draft(job: tuple[str, bytes, Edits]) -> _Draft | str:
    """Draft a file with its fixes, or return why that cannot be done."""
    from dotwise.tools.lint.rewrite import rewrite

    path, data, edits = job
    try:
        source = parse_source(data, path)
        fixed = parse_source(source.with_code(rewrite(source.code, edits)), path)
    except SourceError as error:
        return str(error)
    if len(fixed.sites) != len(source.sites) - sum(bool(each.name) for each in edits.dots.values()):
        return "LibCST and Python disagree on where its calls are"
    return _Draft(Change(path, data, fixed.data), len(edits.dots), [fixed.start(x.call) for x in fixed.sites])


def _groups(modules: list[Module], linked: list[list[Module]]) -> Iterable[frozenset[Module]]:
    """Return the sets of modules that must be written together, since links join them."""
    group_of = {module: frozenset([module]) for module in modules}
    for together in linked:
        whole = frozenset().union(*{group_of[module] for module in together})
        group_of |= dict.fromkeys(whole, whole)
    return dict.fromkeys(group_of.values())


def _commit(drafts: dict[str, _Draft | str], outcomes: dict[str, Outcome], options: Options) -> list[str]:
    """Write the files that belong together, or none, since a launch must not name a parameter that its kernel
    lacks."""
    sound = {path: draft for path, draft in sorted(drafts.items()) if isinstance(draft, _Draft)}
    failed = {path: draft for path, draft in sorted(drafts.items()) if isinstance(draft, str)}
    if not failed and not options.diff:
        try:
            replace_files([draft.change for draft in sound.values()])
        except Unwritten as error:
            failed = {error.path: error.reason}
    for path in drafts if failed else ():
        reason = failed.get(path) or f"it must change together with {next(iter(failed))}"
        outcomes[path].fail(SourceError(f"is not fixed: {reason}"))
    for path, draft in () if failed else sound.items():
        outcomes[path].changed = draft.changed
        outcomes[path].diff = diff(draft.change) if options.diff else b""
    return [] if failed else list(sound)
