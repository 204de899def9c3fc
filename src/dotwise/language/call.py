"""Check a call of `tl_dot` while its kernel compiles, and plan it for the target that it compiles for.

The plan says which instructions do the dot: `tl.dot` as it is, on pieces, or a chain of FMA. Triton's
interpreter has no target, so there the plan is for the GPU that it imitates. The `imitation` is the GPU that
Triton's interpreter stands in for.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import triton.language as tl

from dotwise.hardware import TARGETS, Dot, Shape, Target, find_target, toolchain
from dotwise.hardware.dot_plan import SUM_TYPES, DotPlan, for_interpreter, plan_dot
from dotwise.hardware.facts import BITS_OF_TYPE
from dotwise.numerics.schemes import DOT_PRECISIONS, SCHEMES, Level, Scheme

_NAMES = ", ".join(f'"{name}"' for name in DOT_PRECISIONS)
_ADVICE = f"write one of {_NAMES}, or a tl.constexpr parameter that is given dotwise.current_level()"
_RESULTS = {"fp32": (tl.float32, tl.float16, tl.bfloat16), "int32": (tl.int32,), "fp64": (tl.float64,)}

listeners: list[Callable[[str, Dot, str, DotPlan], None]] = []
"""Each of these hears the operands' type, the tile, the precision and the plan of every call."""


@dataclass(frozen=True)
class Call:
    """The facts of one `tl_dot` that `lower` needs at compile time."""

    plan: DotPlan
    operands: tl.dtype
    """The type of both operands, once the narrower is widened."""
    given: tl.dtype
    """The type that `tl.dot` is given, which differs where pieces are cut or the type has no dot."""
    sums: tl.dtype
    """The type of the accumulator."""
    result: tl.dtype
    interpreted: bool


def read_call(
    a: Any, b: Any, input_precision: Any, acc: Any, out_dtype: Any, _semantic: Any = None
) -> tl.constexpr | Call:
    """Check a call of `tl_dot`, and plan it.

    The compiler passes `_semantic`, and the interpreter does not.
    """
    a, b, input_precision, acc, out_dtype = map(_unwrap, (a, b, input_precision, acc, out_dtype))
    precision, dot, operands = _precision(input_precision), _sizes(a, b), _common_type(a.dtype, b.dtype)
    sums = tl.dtype(SUM_TYPES.get(operands.name, "fp32"))
    _check_acc(acc, [*_shape(a)[:-1], dot.n], operands, sums)
    result = _result_type(out_dtype, operands, sums)

    if _semantic is None:
        target, smallest = toolchain.imitation.target, None
    else:
        target, smallest = _compiler(_semantic.builder)
        dot = dot._replace(warps=_semantic.builder.options.num_warps)
    plan = plan_dot(target, toolchain.table_version(), operands.name, precision, dot, smallest)
    for listener in listeners:
        listener(operands.name, dot, precision.name, plan)
    if _semantic is not None:
        return tl.constexpr(Call(plan, operands, tl.dtype(plan.given), sums, result, interpreted=False))
    plan = plan if toolchain.imitation.emulated else for_interpreter(plan, target)
    return Call(plan, operands, tl.dtype(plan.given), sums, result, interpreted=True)


read_call.__triton_builtin__ = True  # type: ignore[attr-defined]


def _compiler(builder: Any) -> tuple[Target, Callable[[str], Shape]]:
    """Ask the compiler for its target and its least tiles. The driver may be absent, or hold another GPU."""

    def smallest(type: str) -> Shape:
        block = tl.block_type(tl.dtype(type), [16, 16])
        return Shape(*map(int, builder.codegen_fns["min_dot_size"](block, block)))

    options = builder.options
    backend = getattr(options, "backend_name", "")
    if backend == "intel":
        target = TARGETS["pvc" if smallest("fp32").n == 16 else "dg2"]
    elif backend == "cuda":
        target = find_target(options.arch.replace("sm", "sm_"))
    else:
        target = find_target(options.arch if backend == "hip" else backend)
    allowed = tuple(name for name in target.precisions if name in options.allowed_dot_input_precisions)
    return replace(target, precisions=allowed), smallest


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _shape(x: tl.tensor) -> list[int]:
    return [_unwrap(size) for size in x.shape]


def _show(value: Any) -> str:
    return f"a {value.dtype} tensor of shape {_shape(value)}" if isinstance(value, tl.tensor) else repr(value)


def _precision(name: Any) -> Level | Scheme:
    """Return the level or scheme of that name, or raise an error that says what to write."""
    if isinstance(name, tl.tensor):
        raise TypeError(
            f"tl_dot's third argument is the precision, not a tensor: {_ADVICE}; pass an accumulator as acc="
        )
    if not isinstance(name, str):
        raise TypeError(f"tl_dot needs a precision, not {name!r}: {_ADVICE}")
    if name not in DOT_PRECISIONS:
        why = " is only for dotwise.matmul" if name in SCHEMES else " is unknown"
        raise ValueError(f"tl_dot's precision {name!r}{why}: {_ADVICE}")
    return DOT_PRECISIONS[name]


def _sizes(a: Any, b: Any) -> Dot:
    """Return a dot's sizes, or raise if the tiles do not fit together."""
    x, y = (_shape(each) if isinstance(each, tl.tensor) else [] for each in (a, b))
    if len(x) < 2 or len(x) != len(y) or x[:-2] != y[:-2] or x[-1] != y[-2]:
        raise ValueError(
            f"tl_dot takes tiles [M, K] and [K, N], or [B, M, K] and [B, K, N], not {_show(a)} and {_show(b)}"
        )
    return Dot(x[-2], y[-1], x[-1], prod(x[:-2]) if x[:-2] else None)


def _common_type(a: tl.dtype, b: tl.dtype) -> tl.dtype:
    """Return the narrowest type that holds both.

    Two kinds of 8-bit float stay as they are, and give one of them.
    """
    if a.name not in BITS_OF_TYPE or b.name not in BITS_OF_TYPE or a.is_int() != b.is_int():
        raise TypeError(
            f"tl_dot takes two tiles of floats or two of int8, not {a} and {b}; convert with .to()"
        )
    if {a.name, b.name} == {"fp16", "bf16"}:
        return tl.float32
    return max(a, b, key=lambda type: BITS_OF_TYPE[type.name])


def _check_acc(acc: Any, shape: list[int], operands: tl.dtype, sums: tl.dtype) -> None:
    """Raise unless the accumulator has the result's shape and a dtype that can hold these sums."""
    if acc is None:
        return
    if not isinstance(acc, tl.tensor) or _shape(acc) != shape:
        raise ValueError(f"tl_dot's acc must have the result's shape, {shape}, but is {_show(acc)}")
    if acc.dtype != sums and not (sums.is_floating() and acc.dtype in _RESULTS["fp32"]):
        raise TypeError(
            f"a dot of {operands} sums in {sums}, so acc cannot be {acc.dtype}; convert with .to()"
        )


def _result_type(out_dtype: Any, operands: tl.dtype, sums: tl.dtype) -> tl.dtype:
    """Return the result's type, or raise if such a dot cannot give that `out_dtype`."""
    choices = _RESULTS[sums.name]
    if not isinstance(out_dtype, tl.dtype) or out_dtype not in (tl.float32, *choices):
        raise TypeError(
            f"a dot of {operands} gives {' or '.join(map(str, choices))}, so out_dtype cannot be "
            f"{_show(out_dtype)}; leave it out, and convert the result with .to()"
        )
    return sums if out_dtype == tl.float32 else out_dtype
