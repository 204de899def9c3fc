"""The output of `dotwise lint`. Findings go to standard output, and all else to standard error.

An `Outcome` is one file's result. Its `unlisted` counts the dots that only `--strict` reports, and it is
`unfinished` if a fix had to leave a call that should change.
"""

import json
import sys
from typing import Any

from dotwise.tools.lint.checking import Options, Outcome
from dotwise.tools.lint.rules import Finding
from dotwise.tools.text import count, one_safe_line

FORMATS = ("text", "json", "github", "sarif")


def report(outcomes: list[Outcome], options: Options, format: str) -> bool:
    """Print the outcomes, and return whether all is clean."""
    findings = [finding for each in outcomes for finding in each.findings]
    errors = [error for each in outcomes for error in each.errors]
    changed = sum(each.changed for each in outcomes)
    if options.diff:
        sys.stdout.buffer.write(b"".join(each.diff for each in outcomes))
    elif format == "json":
        print(json.dumps(list(map(_object, findings)), indent=2))
    elif format == "sarif":
        from dotwise.tools.lint.sarif import sarif_log

        print(json.dumps(sarif_log(findings, errors), indent=2))
    else:
        lines = map(_annotation, errors + findings) if format == "github" else map(_line, findings)
        sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()

    parts = [f"{count(sum(each.checked for each in outcomes), 'file')} checked"]
    if missed := sum(not each.checked for each in outcomes):
        parts.append(f"{missed} not checked")
    if options.change == "add-noqa":
        parts.append(f"{count(changed, 'finding')} {'to silence' if options.diff else 'silenced'}")
    elif options.change:
        parts.append(f"{count(changed, 'call')} {'to fix' if options.diff else 'fixed'}")
    if not options.diff:
        parts.append(count(len(findings), "finding"))
        if unlisted := sum(each.unlisted for each in outcomes):
            parts[-1] += f"; --strict lists {count(unlisted, 'dot')} in TF32 if the caller passes float32"
    notes = [note for each in outcomes for note in each.notes]
    print(*map(_line, notes + errors), ", ".join(parts), sep="\n", file=sys.stderr)
    return not (
        errors or any(each.unfinished for each in outcomes) or (changed if options.diff else findings)
    )


def _object(finding: Finding) -> dict[str, Any]:
    place = {name: value for name, value in finding.position._asdict().items() if value is not None}
    return {"path": finding.path, **place, "code": finding.code, "message": finding.message}


def _line(finding: Finding) -> str:
    line, column, cell = finding.position
    return one_safe_line(
        f"{finding.path}:{f'cell {cell}:' if cell else ''}{line}:{column}: {finding.code} {finding.message}"
    )


def _annotation(finding: Finding) -> str:
    """Return a finding as the command by which GitHub Actions marks a line."""

    def escape(text: str, more: str = "") -> str:
        return one_safe_line(
            "".join(f"%{ord(each):02X}" if each in f"%\r\n{more}" else each for each in text)
        )

    title, file = escape(f"dotwise ({finding.code.rstrip(':')})", ":,"), escape(finding.path, ":,")
    line, column, cell = finding.position
    place = f"file={file},line=1" if cell else f"file={file},line={line},col={column}"
    return f"::error title={title},{place}::{escape(_line(finding))}"
