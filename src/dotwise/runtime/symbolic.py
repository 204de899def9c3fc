"""Turn a function of sizes into a formula: straight-line arithmetic that holds for other sizes too.

The function runs once on `Symbol`s, which record each operation. Whatever it learns of a value, by comparing,
printing or hashing it, becomes a condition of the formula. So where all conditions hold, the function would
take the same branches, and the formula gives its very result in a small share of the time.
"""

import operator
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partialmethod, wraps
from math import ceil
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable)

Formula = Callable[[Any], tuple | int]
"""A formula returns its function's result, or the number of the first condition that the argument fails."""

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NEUTRAL = {("add", 0), ("sub", 0), ("mul", 1), ("floordiv", 1)}


class _Recording:
    """The steps and conditions of one run. Their text holds only numbers and names that are made here."""

    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}
        self.constants: dict[str, Any] = {}
        self.conditions: dict[str, tuple] = {}

    def step(self, value: Any, pattern: str, *operands: Any) -> "Symbol":
        """Return the symbol for an operation, which is spelt by `pattern` and now gives `value`."""
        text = pattern.format(*map(self.spell, operands))
        if text not in self.symbols:
            self.symbols[text] = Symbol(self, value, f"x{len(self.symbols)}", text, operands)
        return self.symbols[text]

    def require(self, holds: bool, pattern: str, *operands: Any) -> bool:
        """Record that a comparison must come out as it has now, and return that outcome."""
        text = pattern.format(*map(self.spell, operands))
        self.conditions.setdefault(f"not ({text})" if holds else text, operands)
        return holds

    def spell(self, x: Any) -> str:
        """Return a value as Python text for the formula."""
        if type(x) is Symbol:
            return x.name
        if type(x) is int:
            return f"({x})"
        if isinstance(x, tuple):
            return f"({''.join(f'{self.spell(each)}, ' for each in x)})"
        self.constants[name := f"c{id(x)}"] = x
        return name

    def open(self, place: "Symbol") -> Any:
        """Copy a value, with a symbol for each number in its tuples and in its `varying` fields."""
        x = place.value
        if isinstance(x, tuple):
            self.require(True, "isinstance({0}, tuple) and len({0}) == {1}", place, len(x))
            items = (self.open(self.step(each, "{}[{}]", place, i)) for i, each in enumerate(x))
            return getattr(x, "_make", tuple)(items)
        if type(x) in (int, float) or hasattr(x, "varying"):
            self.require(True, "type({}) is {}", place, type(x))
            if not hasattr(x, "varying"):
                return place
            parts = {f.name: self.step(getattr(x, f.name), f"{{}}.{f.name}", place) for f in fields(x)}
            return replace(
                x, **{k: self.open(v) if k in x.varying else self.fix(v) for k, v in parts.items()}
            )
        return self.fix(place)

    def fix(self, place: "Symbol") -> Any:
        """Return a symbol's value, to which the formula is then limited."""
        self.constants[name := f"c{id(place.value)}"] = place.value
        self.require(True, f"{{0}} is {name} or {{0}} == {name}", place)
        return place.value

    def formula(self, result: tuple) -> Formula:
        """Compile the steps, each just before its first use, so that a failing condition costs little."""
        lines, done = ["def formula(given):"], set[str]()

        def compute(x: Any) -> None:
            if isinstance(x, tuple):
                for each in x:
                    compute(each)
            elif type(x) is Symbol and x.name not in done:
                done.add(x.name)
                compute(x.operands)
                lines.append(f"{x.name} = {x.text}")

        for number, (failure, operands) in enumerate(self.conditions.items()):
            compute(operands)
            lines.append(f"if {failure}: return {number}")
        compute(result)
        lines.append(f"return {self.spell(result)}")
        exec("\n    ".join(lines), self.constants)
        return self.constants["formula"]


class Symbol:
    """A number, with the operation that computed it."""

    __slots__ = ("name", "operands", "recording", "text", "value")

    def __init__(self, recording: _Recording, value: Any, name: str, text: str, operands: tuple) -> None:
        self.recording, self.value, self.name = recording, value, name
        self.text, self.operands = text, operands

    def _combine(self, name: str, reflected: bool, other: Any) -> Any:
        if not isinstance(other, int | float | Symbol):
            return NotImplemented
        if isinstance(other, int) and type(self.value) is int:
            if (name, other) in _NEUTRAL and (not reflected or name in ("add", "mul")):
                return self
            if (name, other) == ("mul", 0):
                return 0
        pair = (other, self) if reflected else (self, other)
        value = getattr(operator, name)(*map(_value_of, pair))
        return self.recording.step(value, f"{{}} {_ARITHMETIC[name]} {{}}", *pair)

    def _compare(self, name: str, other: Any) -> bool:
        holds = getattr(operator, name)(self.value, _value_of(other))
        return self.recording.require(holds, f"{{}} {_COMPARISONS[name]} {{}}", self, other)

    def __neg__(self) -> "Symbol":
        return self.recording.step(-self.value, "-{}", self)

    def __pos__(self) -> "Symbol":
        return self

    def __ceil__(self) -> "Symbol":
        return self.recording.step(ceil(self.value), "{}({})", ceil, self)

    def __divmod__(self, other: Any) -> tuple:
        return self._combine("floordiv", False, other), self._combine("mod", False, other)

    def __bool__(self) -> bool:
        return self._compare("ne", 0)

    def __index__(self) -> int:
        return self.recording.fix(self)

    def __hash__(self) -> int:
        return hash(self.recording.fix(self))

    def __repr__(self) -> str:
        return repr(self.recording.fix(self))

    def bit_length(self) -> int:
        return self.recording.fix(self.recording.step(self.value.bit_length(), "{}.bit_length()", self))


for _name in _ARITHMETIC:
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol._combine, _name, False))
    setattr(Symbol, f"__r{_name}__", partialmethod(Symbol._combine, _name, True))
for _name in _COMPARISONS:
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol._compare, _name))


def one_step(function: _Function) -> _Function:
    """Make a formula call this function from numbers to a number, so that its branches add no conditions."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        value = function(*map(_value_of, arguments))
        if (symbol := next((x for x in arguments if type(x) is Symbol), None)) is None:
            return value
        return symbol.recording.step(value, f"{{}}({'{}, ' * len(arguments)})", function, *arguments)

    return call  # type: ignore[return-value]


larger, smaller = one_step(max), one_step(min)


def trace(function: Callable[[Any], tuple], example: Any) -> Formula:
    """Return the formula of a function that gives nested tuples, for arguments like this example.

    The numbers that may differ are those in the example's tuples, and in any dataclass that lists their
    fields in an attribute `varying`.
    """
    recording = _Recording()
    return recording.formula(function(recording.open(recording.step(example, "given"))))


def _value_of(x: Any) -> Any:
    return x.value if type(x) is Symbol else x
