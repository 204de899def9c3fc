"""Findings in SARIF 2.1.0, which code scanning reads."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dotwise import __version__
from dotwise.tools.lint.rules import Finding

_RULES = {
    "DW001": "A float32 tl.dot states no precision.",
    "DW002": "A tl.dot has a precision that most AMD GPUs refuse.",
    "DW003": "A tl.dot of the caller's tensors states no precision.",
    "DW004": "A tl.dot's precision rests on allow_tf32 or None.",
    "DW005": "A product is in code that cannot be checked.",
}


def sarif_log(findings: list[Finding], errors: list[Finding]) -> dict[str, Any]:
    """Return the SARIF document of one run."""
    rules = [{"id": code, "shortDescription": {"text": text}} for code, text in _RULES.items()]
    invocation = {"executionSuccessful": not errors, "toolExecutionNotifications": list(map(_entry, errors))}
    run = {
        "tool": {"driver": {"name": "dotwise", "version": __version__, "rules": rules}},
        "invocations": [invocation],
        "columnKind": "unicodeCodePoints",
        "results": [{"ruleId": each.code, **_entry(each)} for each in findings],
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _entry(finding: Finding) -> dict[str, Any]:
    """Return a finding's level, message and location under SARIF's keys."""
    path, (line, column, cell) = Path(finding.path), finding.position
    # A line of a cell is no line of the file.
    text = f"cell {cell}, line {line}: {finding.message}" if cell else finding.message
    place = {
        "artifactLocation": {
            "uri": path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
        },
        "region": {"startLine": 1} if cell else {"startLine": line, "startColumn": column},
    }
    return {"level": "error", "message": {"text": text}, "locations": [{"physicalLocation": place}]}
