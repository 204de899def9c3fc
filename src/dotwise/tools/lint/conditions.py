"""The facts that the test of an `if` gives about each of its two arms."""

import ast
import re
from typing import NamedTuple

# Not `torch.cuda` and not a compute capability: ROCm answers to both.
_NVIDIA = re.compile(
    r"nvidia|ampere|hopper|blackwell|tf32_supported|(supports|has)_tf32|^_?is_cuda|is_cuda\(|backend.* 'cuda'"
)
_AMD = re.compile(r"(?<![a-z])(amd|hip|rocm)(?!\w)")
_DENIAL = re.compile(r"(?<![a-z])(no|non|not)_")


class Known(NamedTuple):
    """What is known inside one arm of a branch."""

    has_tf32: bool = False
    """Whether only a GPU that has TF32 gets there, going by the names in the test."""
    not_none: frozenset[str] = frozenset()
    """The names that cannot be None there."""


def facts_by_branch(test: ast.expr) -> tuple[Known, Known]:
    """Return what is known where the test holds, and where it does not."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return facts_by_branch(test.operand)[::-1]
    if isinstance(test, ast.BoolOp):
        holds, fails = zip(*map(facts_by_branch, test.values), strict=True)
        return (_all(holds), _any(fails)) if isinstance(test.op, ast.And) else (_any(holds), _all(fails))
    if isinstance(test, ast.Compare):
        sign, right = type(test.ops[0]), test.comparators[0]
        if len(test.ops) > 1 or sign not in (ast.Eq, ast.NotEq, ast.Is, ast.IsNot):
            return Known(), Known()
        equal = sign in (ast.Eq, ast.Is)
        if isinstance(right, ast.Constant) and right.value is None:
            return facts_by_branch(test.left)[::-1] if equal else facts_by_branch(test.left)
        if isinstance(right, ast.Constant) and isinstance(right.value, str):
            known = _by_words(f"{ast.unparse(test.left)} {right.value!r}")
            return known if equal else known[::-1]
    if not isinstance(test, ast.Name | ast.Attribute | ast.Call):
        return Known(), Known()
    true, false = _by_words(f"{ast.unparse(test.func)}(" if isinstance(test, ast.Call) else ast.unparse(test))
    return true._replace(not_none=frozenset([test.id] if isinstance(test, ast.Name) else [])), false


def _by_words(text: str) -> tuple[Known, Known]:
    """Return what a test's words suggest: one for NVIDIA means TF32 where it holds, and one for AMD where
    not."""
    text = "" if _DENIAL.search(text.lower()) else text.lower()
    return Known(bool(_NVIDIA.search(text))), Known(bool(_AMD.search(text)))


def _all(facts: tuple[Known, ...]) -> Known:
    """Return what is known if all of these hold."""
    return Known(any(each.has_tf32 for each in facts), frozenset().union(*(each.not_none for each in facts)))


def _any(facts: tuple[Known, ...]) -> Known:
    """Return what is known if at least one of these holds."""
    names = frozenset.intersection(*(each.not_none for each in facts))
    return Known(all(each.has_tf32 for each in facts), names)
