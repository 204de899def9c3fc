"""The parser of `--signature`, which gives the types, constants and hints that a kernel is compiled for."""

import ast
import re
from typing import Any, NamedTuple

import triton.language as tl

_SHORT = {f"{kind}{bits}" for kind in "iu" for bits in (1, 8, 16, 32, 64)}
_TYPES = {*tl.dtype.FP_TYPES, *_SHORT}
_ADVICE = (
    'write a type such as "*fp32", "*fp16:16" or "i32" for each argument, and a value for each constexpr'
)


class Signature(NamedTuple):
    """A kernel's arguments in the three parts that Triton's `ASTSource` takes."""

    types: dict[str, str]
    constants: dict[str, Any]
    hints: dict[tuple[int], list]


def read_signature(text: str, kernel: Any, tuned: dict[str, Any]) -> Signature:
    """Parse items that go by position or as name=item.

    The `tuned` values and then the defaults fill in the rest.
    """
    names, given = kernel.arg_names, {}
    items = [each.strip() for each in re.split(r",(?![^(\[<]*[)\]>])", text) if each.strip()]
    for place, item in enumerate(items):
        if named := re.fullmatch(r"(\w+)\s*=\s*(.*)", item):
            name, item = named.groups()
        else:
            name = names[place] if place < len(names) else f"number {place + 1}"
        if name not in names or name in given:
            fault = "is given twice" if name in given else "does not exist"
            raise ValueError(f"argument {name} {fault}; {kernel.fn.__name__} takes {', '.join(names)}")
        given[name] = item

    signature, missing = Signature({}, {}, {}), []
    for parameter in kernel.params:
        name = parameter.name
        if name in given and not parameter.is_constexpr and given[name] != "None":
            signature.types[name], divisor = _read_type(name, given[name])
            signature.hints.update({(parameter.num,): [["tt.divisibility", divisor]]} if divisor > 1 else {})
        elif name in given or name in tuned or parameter.has_default:
            signature.types[name] = "constexpr"
            value = _read_value(given[name]) if name in given else tuned.get(name, parameter.default)
            signature.constants[name] = value
        else:
            missing.append(name)
    if missing:
        raise ValueError(f"--signature lacks {', '.join(missing)}; {_ADVICE}")
    return signature


def _read_type(name: str, item: str) -> tuple[str, int]:
    """Return an argument's type, and the number that divides its value, as in "*fp16:16"."""
    found = re.fullmatch(r"(\*?(\w+)|tensordesc<.+>)(?::(\d+))?", item)
    if not found or (found[2] and found[2] not in _TYPES):
        raise ValueError(f"{item!r} is no type for {name}; {_ADVICE}")
    return found[1], int(found[3] or 1)


def _read_value(item: str) -> Any:
    """Return a literal, a type of Triton's, or else a word that a shell has taken the quotes off."""
    try:
        return ast.literal_eval(item)
    except (ValueError, SyntaxError):
        if item in tl.dtype.FP_TYPES:
            return tl.dtype(item)
        type = getattr(tl, item.removeprefix("tl."), None)
        return type if isinstance(type, tl.dtype) else item
