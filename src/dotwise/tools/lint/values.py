"""What `dotwise lint` knows of an expression: the set of its possible values. Types follow Triton's rules."""

import ast
from functools import lru_cache
from typing import Any, NamedTuple

Value = frozenset

# A tensor is the name of its type, and the rest of these are what an expression may be besides.
FP32, FP16, BF16, FP8, FP64, INT = "fp32", "fp16", "bf16", "fp8", "fp64", "int"
UNKNOWN_TYPE = "open"
"""The type of whatever the caller passes, or of anything else that the source does not tell."""
PYTHON_FLOAT, PYTHON_INT, CONSTEXPR = "fraction", "whole", "constant"
"""A Python float, a Python int, and a compile-time value that may be either."""
NONE = "none"

TENSORS = (FP32, FP16, BF16, FP8, FP64, INT)
NO_VALUE: Value = Value()
UNKNOWN, FLOAT32, INTEGER = Value([UNKNOWN_TYPE]), Value([FP32]), Value([INT])

TRITON_LANGUAGE = "triton.language"
MOST_CHOICES = 32


class Imported(NamedTuple):
    """A name that an import has bound."""

    name: str
    """The full dotted name."""
    line: int
    """The line on which its import statement starts."""
    guessed: bool = False
    """Whether it came from another module, under one of Triton's usual names."""


class Function(NamedTuple):
    """A value that is a function of this module."""

    node: ast.FunctionDef | ast.AsyncFunctionDef


class TypeOf(NamedTuple):
    """The `dtype` of a tensor."""

    tensor: str


class Items(NamedTuple):
    """A tuple or a list, with the value of each item."""

    values: tuple[Value, ...]


def join(first: Value, second: Value) -> Value:
    """Return the value that may be either. Past `MOST_CHOICES`, only whether it may be float32 is kept."""
    both = first | second
    return both if len(both) <= MOST_CHOICES else UNKNOWN | (both & FLOAT32)


def named_type(name: str) -> str | None:
    """Return the type for a name in Triton's language, such as "float16"."""
    if name.startswith("float8"):
        return FP8
    if name.rstrip("0123456789") in ("int", "uint"):
        return INT
    return {"float32": FP32, "float16": FP16, "bfloat16": BF16, "float64": FP64}.get(name)


def of_type(dtype: Value) -> Value:
    """Return the value of a tensor with that dtype."""
    return Value(each.tensor if isinstance(each, TypeOf) else UNKNOWN_TYPE for each in dtype)


@lru_cache(4096)
def as_tensor(value: Value) -> Value:
    """Return the types that a value has as a tensor, where a Python float becomes float32."""
    kinds = {PYTHON_FLOAT: FP32, PYTHON_INT: INT}
    return Value(each if each in TENSORS else kinds.get(each, UNKNOWN_TYPE) for each in value)


@lru_cache(4096)
def widened(value: Value, *types: str) -> Value:
    """Return the value with float32 in place of those types."""
    return Value(FP32 if each in types else each for each in as_tensor(value))


@lru_cache(4096)
def promoted(left: Value, right: Value, dividing: bool = False) -> Value:
    """Return the value of an arithmetic operation on two values, by Triton's promotion."""
    return Value(_promote(x, y, dividing) for x in left for y in right)


def _promote(x: Any, y: Any, dividing: bool) -> str:
    """Return the type that Triton gives an arithmetic operation on x and y, or `UNKNOWN_TYPE`."""
    pair = {each if isinstance(each, str) and each != NONE else UNKNOWN_TYPE for each in (x, y)}
    if not (tensors := pair - {PYTHON_FLOAT, PYTHON_INT, CONSTEXPR}):
        return (
            PYTHON_FLOAT
            if dividing or PYTHON_FLOAT in pair
            else CONSTEXPR
            if CONSTEXPR in pair
            else PYTHON_INT
        )
    if FP64 in tensors:
        return FP64
    if FP32 in tensors or dividing or pair == {INT, PYTHON_FLOAT}:
        return FP32
    if UNKNOWN_TYPE in tensors or pair == {INT, CONSTEXPR}:
        return UNKNOWN_TYPE
    if len(tensors) == 1:
        return tensors.pop()
    return FP16 if FP16 in tensors else FP32 if BF16 in tensors else UNKNOWN_TYPE


def imported(name: Any) -> Value:
    """Return an import's value, which is unknown unless it comes from Triton or from dotwise."""
    ours = not isinstance(name, Imported) or name.name.partition(".")[0] in ("triton", "dotwise")
    return Value([name]) if ours else UNKNOWN


@lru_cache(4096)
def attributes(value: Value, name: str) -> Value:
    """Return the value of an attribute, over all that its owner may be."""
    return Value(attribute(each, name) for each in value)


def attribute(owner: Any, name: str) -> Any:
    """Return what is known of `owner.name`, or `UNKNOWN_TYPE` if nothing is."""
    if isinstance(owner, Imported):
        if owner.name.startswith(TRITON_LANGUAGE) and (type := named_type(name)):
            return TypeOf(type)
        return owner._replace(name=f"{owner.name}.{name}")
    if isinstance(owner, TypeOf):
        return owner if name in ("element_ty", "scalar", "value") else UNKNOWN_TYPE
    if owner in TENSORS:
        return {"T": owner, "dtype": TypeOf(owner), "type": TypeOf(owner)}.get(name, UNKNOWN_TYPE)
    return UNKNOWN_TYPE


def item(value: Value, place: int, count: int | None = None) -> Value:
    """Return one item of a tuple, which must have `count` items if that is given."""
    found = NO_VALUE
    for each in value:
        size = len(each.values) if isinstance(each, Items) else 0
        found = join(found, each.values[place] if place < size and count in (None, size) else UNKNOWN)
    return found


def flat(value: Value) -> Value:
    """Return the value with any tuple in it made unknown."""
    return Value(UNKNOWN_TYPE if isinstance(each, Items) else each for each in value)
