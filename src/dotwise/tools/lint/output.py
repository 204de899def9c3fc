"""What `dotwise lint` prints. Findings go to standard output, and all else to standard error."""

import json
import sys

from dotwise.tools.lint.checking import Options, Outcome
from dotwise.tools.lint.rules import Finding
from dotwise.tools.text import count, plain


def report(outcomes: list[Outcome], options: Options, format: str) -> bool:
    """Returns whether all is clean."""
    findings = [finding for each in outcomes for finding in each.findings]
    errors, fixed = [each.error for each in outcomes if each.error], sum(each.fixed for each in outcomes)
    if options.diff:
        sys.stdout.buffer.write(b"".join(each.diff for each in outcomes))
    elif format == "json":
        print(json.dumps([each._asdict() for each in findings], indent=2))
    else:
        lines = map(_annotation, errors + findings) if format == "github" else map(_line, findings)
        sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()

    parts = [f"{count(sum(each.checked for each in outcomes), 'file')} checked"]
    if options.diff or options.fix:
        parts.append(f"{count(fixed, 'call')} {'to fix' if options.diff else 'fixed'}")
    if not options.diff:
        parts.append(count(len(findings), "finding"))
    notes = [note for each in outcomes for note in each.notes]
    print(*map(_line, notes + errors), ", ".join(parts), sep="\n", file=sys.stderr)
    return not (errors or (fixed if options.diff else findings))


def _line(finding: Finding) -> str:
    return plain(f"{finding.path}:{finding.line}:{finding.column}: {finding.code} {finding.message}")


def _annotation(finding: Finding) -> str:
    def escape(text: str, more: str = "") -> str:
        return plain("".join(f"%{ord(each):02X}" if each in f"%\r\n{more}" else each for each in text))

    title, file = escape(f"dotwise ({finding.code.rstrip(':')})", ":,"), escape(finding.path, ":,")
    place = f"file={file},line={finding.line},col={finding.column}"
    return f"::error title={title},{place}::{escape(_line(finding))}"
