"""The type that each of Triton's functions gives. A method is the function of its name.

A `Value` is the set of types that an expression may have. `UNKNOWN_TYPE` among them is whatever the caller
passes.
"""

import ast
from collections.abc import Callable
from typing import NamedTuple

from dotwise.tools.lint.values import (
    BF16,
    FLOAT32,
    FP8,
    FP16,
    FP32,
    FP64,
    INT,
    INTEGER,
    NONE,
    UNKNOWN,
    UNKNOWN_TYPE,
    Items,
    Value,
    as_tensor,
    of_type,
    promoted,
    widened,
)

DOT_PARAMETERS = (
    "input",
    "other",
    "acc",
    "input_precision",
    "allow_tf32",
    "max_num_imprecise_acc",
    "out_dtype",
)


class Arguments(NamedTuple):
    """The values of a call's arguments."""

    positional: list[Value]
    named: dict[str, Value]

    def get(self, place: int, name: str = "") -> Value | None:
        """Return the argument at that position or with that name, or None if the call has neither."""
        return self.positional[place] if place < len(self.positional) else self.named.get(name)

    @property
    def first(self) -> Value:
        return self.get(0, "input") or self.named.get("x") or UNKNOWN


def last_name(node: ast.AST | None) -> str:
    """Return the `c` of `a.b.c`."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def dot_arguments(call: ast.Call) -> dict[str, ast.expr]:
    """Return a dot's arguments by their parameters' names, without those that are written as None."""
    given = dict(zip(DOT_PARAMETERS, call.args, strict=False)) | {
        each.arg or "**": each.value for each in call.keywords
    }
    return {name: x for name, x in given.items() if not (isinstance(x, ast.Constant) and x.value is None)}


def result_of(name: str, arguments: Arguments) -> Value:
    """Return the value that Triton's function of that name gives for these arguments."""
    return _RESULTS[name](arguments) if name in _RESULTS else UNKNOWN


def _dot(arguments: Arguments, out_dtype: Value | None) -> Value:
    """Return a dot's type.

    Integers and float64 keep theirs, and other operands give float32 or `out_dtype`.
    """
    operands = as_tensor(arguments.first) | as_tensor(arguments.get(1, "other") or UNKNOWN)
    if known := operands & {INT, FP64}:
        return known if operands <= known | {UNKNOWN_TYPE} else known | FLOAT32
    return (
        FLOAT32 if out_dtype is None or operands - {UNKNOWN_TYPE} in ({FP32}, {BF16}) else of_type(out_dtype)
    )


def _typed(place: int, default: Callable[[Arguments], Value]) -> Callable[[Arguments], Value]:
    """Return the type rule of a function that takes a `dtype` at that position."""

    def result(arguments: Arguments) -> Value:
        dtype = arguments.get(place, "dtype")
        return default(arguments) if dtype is None or dtype == {NONE} else of_type(dtype)

    return result


def _same(arguments: Arguments) -> Value:
    return as_tensor(arguments.first)


def _extreme(arguments: Arguments) -> Value:
    """Return the type of `max` and `min`, which widen a narrow float unless they also return indices."""
    if arguments.get(2, "return_indices"):
        return Value([Items((_same(arguments), INTEGER))])
    return widened(arguments.first, FP16, BF16, FP8)


def _larger(arguments: Arguments) -> Value:
    """Return the type of `maximum`, `minimum` and `clamp`."""
    return promoted(widened(arguments.first, BF16), widened(arguments.get(1, "y") or UNKNOWN, BF16))


def _either(arguments: Arguments) -> Value:
    """Return the type of `where`."""
    return as_tensor(promoted(arguments.get(1, "x") or UNKNOWN, arguments.get(2, "y") or UNKNOWN))


_KEEPING = """trans permute reshape view ravel expand_dims broadcast_to squeeze unsqueeze flip sort abs join
    interleave cat gather zeros_like associative_scan reduce multiple_of max_contiguous"""
# These take no type narrower than float32.
_REAL = """exp exp2 log log2 sqrt sqrt_rn rsqrt sin cos erf floor ceil sigmoid softmax tanh pow log1p expm1
    fast_expf fast_logf fast_log2f fast_dividef fdiv div_rn"""

_RESULTS: dict[str, Callable[[Arguments], Value]] = {
    **dict.fromkeys(_KEEPING.split(), _same),
    **dict.fromkeys(_REAL.split(), lambda given: widened(given.first, FP16, BF16, FP8, INT, UNKNOWN_TYPE)),
    **dict.fromkeys(
        ("arange", "argmax", "argmin", "program_id", "num_programs", "randint"), lambda _: INTEGER
    ),
    **dict.fromkeys(("rand", "randn", "dot_scaled"), lambda _: FLOAT32),
    **dict.fromkeys(("to", "cast", "zeros"), _typed(1, lambda _: UNKNOWN)),
    **dict.fromkeys(("max", "min"), _extreme),
    **dict.fromkeys(("maximum", "minimum", "clamp"), _larger),
    **dict.fromkeys(("cumsum", "cumprod"), _typed(3, lambda given: widened(given.first, BF16))),
    "full": _typed(2, lambda _: UNKNOWN),
    "sum": _typed(3, _same),
    "where": _either,
    "fma": lambda given: promoted(
        promoted(given.first, given.get(1, "y") or UNKNOWN), given.get(2, "z") or UNKNOWN
    ),
    "split": lambda given: Value([Items((_same(given),) * 2)]),
    "constexpr": lambda given: given.first,
    "dot": lambda given: _dot(given, given.get(DOT_PARAMETERS.index("out_dtype"), "out_dtype")),
    "tl_dot": lambda given: of_type(out) if (out := given.get(4, "out_dtype")) else _dot(given, None),
}
