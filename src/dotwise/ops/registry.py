"""The one list of operators."""

from collections.abc import Callable

from dotwise.ops.attention.operator import ATTENTION
from dotwise.ops.base import Composite, Counted, Operator, Taken
from dotwise.ops.conv.operator import CONVOLUTION
from dotwise.ops.gemm.operator import MATMUL
from dotwise.ops.linalg.operator import LINALG

OPERATORS: list[Operator] = [MATMUL, ATTENTION, CONVOLUTION, LINALG]


def find_taken(name: str) -> tuple[Operator, Taken] | None:
    """By aten's name."""
    return next(((each, each.taken[name]) for each in OPERATORS if name in each.taken), None)


def find_composite(name: str) -> tuple[Operator, Composite] | None:
    return next(((each, each.composites[name]) for each in OPERATORS if name in each.composites), None)


def find_counted(name: str) -> Callable[..., Counted] | None:
    return next((each.counted[name] for each in OPERATORS if name in each.counted), None)
