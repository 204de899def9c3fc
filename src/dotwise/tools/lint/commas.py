"""Add to and take from a list of arguments or parameters, and keep its layout and its comments."""

from collections.abc import Sequence
from typing import Any, TypeVar

import libcst as cst

Item = TypeVar("Item", cst.Arg, cst.Param)
Gap = cst.BaseParenthesizableWhitespace


def append(items: Sequence[Item], new: Item, opening: Gap) -> list[Item]:
    """Append an item, on a line of its own if the last item has one. A comment stays with its item."""
    if not items:
        return [new]
    *others, last = items
    before, ending = _gap(others[-1]) if others else opening, _gap(last)
    between: Gap = cst.SimpleWhitespace(" ")
    if isinstance(before, cst.ParenthesizedWhitespace):
        between = cst.ParenthesizedWhitespace(indent=before.indent, last_line=before.last_line)
        if isinstance(ending, cst.ParenthesizedWhitespace):
            between = between.with_changes(first_line=ending.first_line)
            ending = ending.with_changes(first_line=cst.TrailingWhitespace(newline=ending.first_line.newline))
    return [
        *others,
        _with_gap(last, between, comma=True),
        _with_gap(new, ending, isinstance(last.comma, cst.Comma)),
    ]


def absorb(kept: cst.Arg, dropped: cst.Arg) -> cst.Arg:
    """Return one argument in the place of two, with the comments of both."""
    gap = with_comments(_gap(dropped), [*comments(_gap(kept)), *comments(dropped)], _gap(kept))
    return _with_gap(kept, gap, isinstance(dropped.comma, cst.Comma))


def comments(node: cst.CSTNode) -> list[cst.Comment]:
    return [node] if isinstance(node, cst.Comment) else [each for x in node.children for each in comments(x)]


def with_comments(gap: Gap, wanted: list[cst.Comment], model: Gap) -> Gap:
    """Return the gap with just those comments. If it has one line, it breaks as the model does."""
    if wanted == comments(gap):
        return gap
    broken = [each for each in (gap, model) if isinstance(each, cst.ParenthesizedWhitespace)]
    broken = broken or [cst.ParenthesizedWhitespace(indent=True, last_line=cst.SimpleWhitespace("    "))]
    first = cst.TrailingWhitespace(cst.SimpleWhitespace("  "), wanted[0])
    later = [cst.EmptyLine(whitespace=broken[-1].last_line, comment=each) for each in wanted[1:]]
    return broken[0].with_changes(first_line=first, empty_lines=later)


def _after(item: Any) -> str:
    """Return the name of LibCST's field for the whitespace after an argument or a parameter."""
    return "whitespace_after_arg" if isinstance(item, cst.Arg) else "whitespace_after_param"


def _gap(item: Item) -> Gap:
    """Return the whitespace that follows an item, up to the next item or the bracket."""
    own = getattr(item, _after(item))
    return item.comma.whitespace_after if isinstance(item.comma, cst.Comma) and own.empty else own


def _with_gap(item: Item, gap: Gap, comma: bool) -> Item:
    """Return the item with that whitespace after it, and with or without a comma."""
    if not comma:
        return item.with_changes(comma=cst.MaybeSentinel.DEFAULT, **{_after(item): gap})
    old = item.comma if isinstance(item.comma, cst.Comma) else cst.Comma()
    return item.with_changes(
        comma=old.with_changes(whitespace_after=gap), **{_after(item): cst.SimpleWhitespace("")}
    )
