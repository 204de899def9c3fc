"""`tl_dot` itself, which only hands over to `lowering`.

`torch.compile` copies the source of a kernel and of the functions that it names into a module of its own,
where no other object of ours would be found. So the way to them is an import inside a function.
"""

import hashlib
import inspect
from typing import Any

import triton
import triton.language as tl

from dotwise.hardware import dot_cost, dot_plan, facts, table
from dotwise.language import call, chains, guard, lowering, rounding, tiles
from dotwise.numerics import bounds, schemes, units


@triton.constexpr_function
def _dotwise_lowering() -> "Any":
    from dotwise.language.lowering import lower

    return lower


# Compiled kernels are cached under a hash of the source that they name, which must change when ours does.
_MODULES = (
    call,
    chains,
    guard,
    lowering,
    rounding,
    tiles,
    dot_cost,
    dot_plan,
    facts,
    table,
    bounds,
    schemes,
    units,
)
_SOURCE = "".join(map(inspect.getsource, _MODULES))
SOURCE_HASH = hashlib.sha256(_SOURCE.encode()).hexdigest()
_dotwise_lowering._unsafe_update_src(f"{_dotwise_lowering.src}    # {SOURCE_HASH}\n")


@triton.jit
def tl_dot(
    a: tl.tensor,
    b: tl.tensor,
    input_precision: tl.constexpr,
    acc: tl.tensor = None,
    out_dtype: tl.constexpr = tl.float32,
) -> tl.tensor:
    """a @ b + acc, for tiles of any size, on any target.

    `input_precision` applies to float32 operands. A level, "highest", "high" or "medium", takes the dot that
    is estimated fastest among those that keep its bound. A scheme, "ieee", "tf32", "tf32rn", "tf32x3",
    "bf16x3" or "bf16x6", fixes the arithmetic. A target that lacks a scheme uses one that is more accurate.

    Floats sum in float32, and are rounded once if `out_dtype` is float16 or bfloat16. The narrower of two
    float types is widened, as is a narrower `acc`. Only 8-bit floats may sum more coarsely, as in `tl.dot` on
    Hopper. int8 gives int32, and float64 gives float64.
    """
    return _dotwise_lowering()(a, b, input_precision, acc, out_dtype)
