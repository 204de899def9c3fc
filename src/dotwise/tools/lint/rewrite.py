"""Carry out the edits of `dotwise lint --fix` with LibCST, which keeps comments, layout and line ends.

A `DotEdit` has the `name` of `tl_dot` unless the call stays a `tl.dot`, and a `precision` unless the call
keeps its own. With `condition`, the old `allow_tf32` chooses between that precision and "ieee".
"""

from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from dotwise.tools.lint import commas
from dotwise.tools.lint.edits import DotEdit, Edits
from dotwise.tools.lint.operations import DOT_PARAMETERS
from dotwise.tools.lint.source import SourceError

_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_PRECISIONS = ("input_precision", "allow_tf32")
_KEYWORDS = {"input": "a", "other": "b"}


def rewrite(code: bytes, edits: Edits) -> bytes:
    """Return a module's code with all the edits made, or raise `SourceError`."""
    rewriter = _Rewriter(edits)
    try:
        module = cst.parse_module(code)
        if code.endswith(b"\r"):
            # LibCST overlooks such an end of the last line.
            module = module.with_changes(has_trailing_newline=True)
        if module.bytes != code:
            raise SourceError("LibCST cannot write it back as it is")
        code = MetadataWrapper(module, unsafe_skip_copy=True).visit(rewriter).bytes
    except (cst.ParserSyntaxError, UnicodeError, RecursionError) as error:
        raise SourceError(str(error).partition("\n")[0]) from None
    if rewriter.left:
        raise SourceError("LibCST and Python disagree on where its calls are")
    return code


class _Rewriter(cst.CSTTransformer):
    """A transformer that takes each edit out of `left` as it makes it."""

    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, edits: Edits) -> None:
        self.left = Edits(**{name: dict(each) for name, each in vars(edits).items()})
        ends = (line for line, _ in (*edits.dots, *edits.keywords))
        self._lines = {*ends, *edits.parameters, *edits.statements}

    def visit_SimpleStatementLine(self, node: cst.CSTNode) -> bool:
        """Skip the statements that have no edit, since going through them would take a third of the time."""
        place = self.get_metadata(PositionProvider, node)
        return not self._lines.isdisjoint(range(place.start.line, place.end.line + 1))

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        call, end = updated_node, self.get_metadata(PositionProvider, original_node).end
        if keyword := self.left.keywords.pop((end.line, end.column), None):
            return call.with_changes(args=_with_keyword(call, list(call.args), *keyword))
        if (edit := self.left.dots.pop((end.line, end.column), None)) is None:
            return call
        call = call.with_changes(args=_arguments(call, edit))
        if edit.name is None:
            return call
        opening = call.whitespace_before_args
        lost = commas.comments(call.func.with_changes(lpar=[], rpar=[]))
        return call.with_changes(
            func=cst.Name(edit.name, call.func.lpar, call.func.rpar),
            whitespace_before_args=commas.with_comments(opening, lost + commas.comments(opening), opening),
        )

    def leave_FunctionDef(self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef) -> Any:
        if (wanted := self.left.parameters.pop(self._line(original_node), None)) is None:
            return updated_node
        name, annotation, default = map(cst.parse_expression, wanted)
        new = cst.Param(cst.ensure_type(name, cst.Name), cst.Annotation(annotation), default=default)
        kind = "kwonly_params" if updated_node.params.kwonly_params else "params"
        longer = commas.append(getattr(updated_node.params, kind), new, updated_node.whitespace_before_params)
        return updated_node.with_changes(params=updated_node.params.with_changes(**{kind: longer}))

    def leave_Module(self, original_node: Any, updated_node: Any) -> Any:
        """Add new imports at the end of a run of imports."""
        body, wanted = [], set()
        for place, (before, after) in enumerate(zip(original_node.body, updated_node.body, strict=True)):
            body.append(after)
            for part in _parts(before) if self.left.statements else ():
                wanted |= self.left.statements.pop(self._line(part), set())
            following = [part for each in original_node.body[place + 1 : place + 2] for part in _parts(each)]
            if wanted and not (
                following and all(isinstance(x, cst.Import | cst.ImportFrom) for x in following)
            ):
                ordered = sorted(wanted, key=lambda text: (not text.startswith("global"), text))
                lines: list[Any] = list(map(cst.parse_statement, ordered))
                one_line = isinstance(original_node, cst.SimpleStatementSuite)
                body += [each.body[0] for each in lines] if one_line else lines
                wanted = set()
        return updated_node.with_changes(body=body)

    leave_IndentedBlock = leave_SimpleStatementSuite = leave_Module

    def _line(self, node: cst.CSTNode) -> int:
        return self.get_metadata(PositionProvider, node).start.line


def _parts(statement: Any) -> list[cst.CSTNode]:
    """Return the statements of a line, which semicolons may divide."""
    return list(statement.body) if isinstance(statement, cst.SimpleStatementLine) else [statement]


def _arguments(call: cst.Call, edit: DotEdit) -> list[cst.Arg]:
    """Return a call's new arguments.

    Those after the operands get keywords, or in `tl.dot` those after `acc`.
    """
    arguments: list[cst.Arg] = []
    stated = edit.precision is None
    for place, argument in enumerate(call.args):
        name = argument.keyword.value if argument.keyword else DOT_PARAMETERS[place]
        is_none = isinstance(argument.value, cst.Name) and argument.value.value == "None"
        if is_none and name in DOT_PARAMETERS[3:]:
            if arguments:
                arguments[-1] = commas.absorb(arguments[-1], argument)
            continue
        if edit.precision is not None and name in _PRECISIONS:
            argument, stated = argument.with_changes(value=_precision(edit, argument.value)), True
        if argument.keyword or place > (1 if edit.name else 2):
            name = _PRECISIONS[0] if name in _PRECISIONS else _KEYWORDS.get(name, name) if edit.name else name
            equal = argument.equal if argument.keyword else _TIGHT
            argument = argument.with_changes(keyword=cst.Name(name), equal=equal)
        arguments.append(argument)
    return arguments if stated else _with_keyword(call, arguments, _PRECISIONS[0], edit.precision or "")


def _with_keyword(call: cst.Call, arguments: list[cst.Arg], name: str, value: str) -> list[cst.Arg]:
    new = cst.Arg(cst.parse_expression(value), cst.Name(name), _TIGHT)
    return commas.append(arguments, new, call.whitespace_before_args)


def _precision(edit: DotEdit, old: cst.BaseExpression) -> cst.BaseExpression:
    """Return the expression that replaces the value of `input_precision` or `allow_tf32`."""
    new = cst.parse_expression(edit.precision or "")
    if not edit.condition:
        return new.with_changes(lpar=old.lpar, rpar=old.rpar)
    if isinstance(old, cst.IfExp | cst.Lambda | cst.NamedExpr) and not old.lpar:
        old = old.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return cst.IfExp(old, new, cst.SimpleString('"ieee"'))
