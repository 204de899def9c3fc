"""Facts about each GPU architecture: `facts` says what an entry holds, and `table` holds them all."""

from dotwise.hardware.facts import BlockLoad, Dot, Gpu, Instruction, Rates, Shape, Target, Version
from dotwise.hardware.table import (
    COPIES_OPERANDS,
    NEWEST_TRITON,
    OLDEST_TRITON,
    TARGETS,
    TENSOR_COLUMNS,
    find_target,
    is_target_name,
)

__all__ = [
    "COPIES_OPERANDS",
    "NEWEST_TRITON",
    "OLDEST_TRITON",
    "TARGETS",
    "TENSOR_COLUMNS",
    "BlockLoad",
    "Dot",
    "Gpu",
    "Instruction",
    "Rates",
    "Shape",
    "Target",
    "Version",
    "find_target",
    "is_target_name",
]
