"""The records of the operators that `names.py` lists.

Each record lists aten operators in three ways. A taken one may run on our kernels, a composite is made of
others and is taken whole, and a counted one only appears in the report.
"""

from collections.abc import Callable
from importlib import import_module

from dotwise.ops.base import Composite, Counted, Operator, Taken
from dotwise.ops.names import FOLDERS

OPERATORS: list[Operator] = [import_module(f"dotwise.ops.{x}.operator").OPERATOR for x in FOLDERS.values()]


def find_taken(name: str) -> tuple[Operator, Taken] | None:
    """Return the operator that takes this aten operator, and its record of it, or None."""
    return next(((each, each.taken[name]) for each in OPERATORS if name in each.taken), None)


def find_composite(name: str) -> tuple[Operator, Composite] | None:
    return next(((each, each.composites[name]) for each in OPERATORS if name in each.composites), None)


def find_counted(name: str) -> Callable[..., Counted] | None:
    return next((each.counted[name] for each in OPERATORS if name in each.counted), None)
