"""Carry out fixes with LibCST, which keeps comments, layout, encoding and line ends."""

from collections.abc import Sequence
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from dotwise.tools.lint.fixes import MODULE, NAME, Fix
from dotwise.tools.lint.operations import DOT_PARAMETERS
from dotwise.tools.lint.source import Source, SourceError

_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_KEYWORDS = {"input": "a", "other": "b", "allow_tf32": "input_precision"}
_DROPPED_IF_NONE = ("input_precision", "allow_tf32", "max_num_imprecise_acc", "out_dtype")


def rewrite(source: Source, fixes: list[Fix]) -> bytes:
    try:
        module = cst.parse_module(source.data)
        if module.bytes != source.data:
            raise SourceError("LibCST cannot write it back as it is")
        wrapper = MetadataWrapper(module, unsafe_skip_copy=True)
        return wrapper.visit(_Rewriter(source, fixes)).bytes
    except (cst.ParserSyntaxError, UnicodeError, RecursionError) as error:
        raise SourceError(str(error).partition("\n")[0]) from None


class _Rewriter(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, source: Source, fixes: list[Fix]) -> None:
        # Calls may start at one place, as in f(x)(y), but no two end at one.
        self.fixes: dict[tuple[int, int], Fix] = {}
        self.imports: dict[int, set[str]] = {}
        for fix in fixes:
            line, offset = fix.site.call.end_lineno or 0, fix.site.call.end_col_offset or 0
            self.fixes[line, source.column(line, offset)] = fix
            for line in () if fix.imported else fix.site.imports:
                self.imports.setdefault(line, set()).add(fix.name)

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        end = self.get_metadata(PositionProvider, original_node).end
        if (fix := self.fixes.get((end.line, end.column))) is None:
            return updated_node
        name = cst.Name(fix.name, updated_node.func.lpar, updated_node.func.rpar)
        return updated_node.with_changes(func=name, args=_arguments(updated_node, fix))

    def leave_Module(self, original_node: Any, updated_node: Any) -> Any:
        """The import follows Triton's, so it is as optional and as late as that."""
        body, names = [], set()
        for place, (before, after) in enumerate(zip(original_node.body, updated_node.body, strict=True)):
            body.append(after)
            names |= self._names_after(before)
            if names and not any(map(_imports, original_node.body[place + 1 : place + 2])):
                lines = [cst.parse_statement(_import_line(name)) for name in sorted(names)]
                one_line = isinstance(original_node, cst.SimpleStatementSuite)
                body += [each.body[0] for each in lines] if one_line else lines  # type: ignore[index]
                names = set()
        return updated_node.with_changes(body=body)

    leave_IndentedBlock = leave_SimpleStatementSuite = leave_Module

    def _names_after(self, statement: cst.CSTNode) -> set[str]:
        lines = (self.get_metadata(PositionProvider, each).start.line for each in _imports(statement))
        return {name for line in lines for name in self.imports.get(line, ())}


def _imports(statement: cst.CSTNode) -> list[cst.CSTNode]:
    parts = statement.body if isinstance(statement, cst.SimpleStatementLine) else [statement]
    return [each for each in parts if isinstance(each, cst.Import | cst.ImportFrom)]


def _import_line(name: str) -> str:
    return f"from {MODULE} import {NAME}" + f" as {name}" * (name != NAME)


def _arguments(call: cst.Call, fix: Fix) -> list[cst.Arg]:
    """All but the operands get a keyword."""
    arguments: list[cst.Arg] = []
    stated = fix.precision is None
    for place, argument in enumerate(call.args):
        name = argument.keyword.value if argument.keyword else DOT_PARAMETERS[place]
        if (
            name in _DROPPED_IF_NONE
            and isinstance(argument.value, cst.Name)
            and argument.value.value == "None"
        ):
            if arguments:
                arguments[-1] = _absorb(arguments[-1], argument)
            continue
        if fix.precision is not None and name in ("input_precision", "allow_tf32"):
            argument, stated = argument.with_changes(value=_precision(fix, argument.value)), True
        if argument.keyword or place > 1:
            equal = argument.equal if argument.keyword else _TIGHT
            argument = argument.with_changes(keyword=cst.Name(_KEYWORDS.get(name, name)), equal=equal)
        arguments.append(argument)
    if stated:
        return arguments
    new = cst.Arg(cst.parse_expression(fix.precision or ""), cst.Name("input_precision"), _TIGHT)
    return _append(arguments, new, call.whitespace_before_args)


def _precision(fix: Fix, old: cst.BaseExpression) -> cst.BaseExpression:
    new = cst.parse_expression(fix.precision or "")
    if not fix.condition:
        return new.with_changes(lpar=old.lpar, rpar=old.rpar)
    if isinstance(old, cst.IfExp | cst.Lambda | cst.NamedExpr) and not old.lpar:
        old = old.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return cst.IfExp(old, new, cst.SimpleString('"ieee"'))


def _gap(argument: cst.Arg) -> cst.BaseParenthesizableWhitespace:
    """What follows it, up to the next argument or the bracket."""
    if isinstance(argument.comma, cst.Comma) and argument.whitespace_after_arg.empty:
        return argument.comma.whitespace_after
    return argument.whitespace_after_arg


def _with_gap(argument: cst.Arg, gap: cst.BaseParenthesizableWhitespace, comma: bool) -> cst.Arg:
    if not comma:
        return argument.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=gap)
    old = argument.comma if isinstance(argument.comma, cst.Comma) else cst.Comma()
    return argument.with_changes(
        comma=old.with_changes(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace("")
    )


def _absorb(kept: cst.Arg, dropped: cst.Arg) -> cst.Arg:
    """One argument in the place of two, with the comments of both."""
    first, gap = _gap(kept), _gap(dropped)
    if isinstance(first, cst.ParenthesizedWhitespace) and _comments(first):
        later = [cst.EmptyLine(whitespace=first.last_line, comment=each) for each in _comments(gap)]
        ending = gap if isinstance(gap, cst.ParenthesizedWhitespace) else first
        gap = first.with_changes(
            empty_lines=[*first.empty_lines, *later], indent=ending.indent, last_line=ending.last_line
        )
    return _with_gap(kept, gap, isinstance(dropped.comma, cst.Comma))


def _comments(gap: cst.BaseParenthesizableWhitespace) -> list[cst.Comment]:
    if not isinstance(gap, cst.ParenthesizedWhitespace):
        return []
    lines: Sequence[Any] = [gap.first_line, *gap.empty_lines]
    return [each.comment for each in lines if each.comment]


def _append(
    arguments: list[cst.Arg], new: cst.Arg, opening: cst.BaseParenthesizableWhitespace
) -> list[cst.Arg]:
    """On a line of its own if the last argument has one. A comment stays with its argument."""
    *others, last = arguments
    before, ending = _gap(others[-1]) if others else opening, _gap(last)
    between: cst.BaseParenthesizableWhitespace = cst.SimpleWhitespace(" ")
    if isinstance(before, cst.ParenthesizedWhitespace):
        between = cst.ParenthesizedWhitespace(indent=before.indent, last_line=before.last_line)
        if isinstance(ending, cst.ParenthesizedWhitespace):
            between = between.with_changes(first_line=ending.first_line)
            ending = ending.with_changes(first_line=cst.TrailingWhitespace(newline=ending.first_line.newline))
    return [
        *others,
        _with_gap(last, between, True),
        _with_gap(new, ending, isinstance(last.comma, cst.Comma)),
    ]
