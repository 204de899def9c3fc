"""Make Triton's interpreter compute every dot as a GPU would.

`fma_chain` sums by FMA, and `accumulate` as a tensor core does. To raise a dot is to give it float32's
accuracy in place of TF32's. A scheme's `corrections` are its products with a low piece. A target `splits` if
Triton carries out its split precisions, and does not just multiply in float32.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from dotwise.emulate.dot import dot
from dotwise.emulate.numbers import Array, fma, round_to
from dotwise.emulate.units import accumulate, fma_chain
from dotwise.hardware import Dot, Target, devices, toolchain
from dotwise.hardware.dot_plan import plan_float32
from dotwise.language import intercept
from dotwise.numerics.schemes import BF16, DOT_SCHEMES, FP16, FP32, IEEE

_FORMATS = {format.name: format for format in (FP32, FP16, BF16)}


class _Product(TensorHandle):
    """The result of a dot."""

    onto: Callable[[TensorHandle], TensorHandle]
    """A function that repeats the dot with another accumulator."""
    from_zero = False


@contextmanager
def emulating(target: Target) -> Iterator[None]:
    """Make the interpreter compute dots as the target does, and refuse what the target's compiler would."""
    builder = interpreter_builder
    # The drop-in starts to raise bare dots once this is imported.
    import_module("dotwise.language.raising")

    def smallest(a: tl.block_type, b: tl.block_type) -> tuple[int, ...]:
        return target.smallest_tile(a.scalar.name.removeprefix("u"), toolchain.table_version())

    changes = {
        "options": replace(builder.options, allowed_dot_input_precisions=target.precisions),
        "codegen_fns": builder.codegen_fns | {"min_dot_size": smallest},
        "create_dot": partial(_create_dot, target, builder.create_dot),
        "create_fadd": partial(_create_fadd, builder.create_fadd),
        "create_fma": partial(_create_fma, builder.create_fma),
        "cast_impl": partial(_cast, builder.cast_impl),
    }
    with ExitStack() as stack:
        stack.callback(devices.forget_places)
        stack.enter_context(patch.multiple(builder, **changes))
        stack.enter_context(intercept.handling(_note_the_start))
        stack.enter_context(
            patch.object(toolchain, "imitation", toolchain.Imitation(target, named=True, emulated=True))
        )
        devices.forget_places()
        yield


def _note_the_start(proceed: intercept.Proceed, call: intercept.DotCall) -> tl.tensor:
    """Mark the result of a dot that has no accumulator, since a later addition may become that."""
    result = proceed(call)
    if isinstance(result.handle, _Product):
        result.handle.from_zero = call.acc is None
    return result


def _create_fadd(original: Callable[..., TensorHandle], x: TensorHandle, y: TensorHandle) -> TensorHandle:
    """Add two tensors, but turn `acc + dot(a, b)` into `dot(a, b, acc)` as the compiler does."""
    for product, other in ((y, x), (x, y)):
        if isinstance(product, _Product) and product.from_zero:
            return product.onto(other)
    return original(x, y)


def _create_dot(
    target: Target,
    original: Callable[..., TensorHandle],
    a: TensorHandle,
    b: TensorHandle,
    acc: TensorHandle,
    precision: Any,
    imprecise: int,
) -> TensorHandle:
    """Compute a dot with the target's bits, in place of the interpreter's `original`."""
    if a.dtype.name not in _FORMATS:
        # Integers are exact, and float64 differs in its last bits alone.
        if a.dtype.is_fp8():
            message = f"dotwise does not emulate a dot of {a.dtype}: its sums are NumPy's"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return original(a, b, acc, precision, imprecise)
    x, y, start = (_values(each).reshape(-1, *each.data.shape[-2:]) for each in (a, b, acc))
    with np.errstate(all="ignore"):
        total = _multiply(target, a.dtype.name, precision.name.lower(), x, y.swapaxes(1, 2), start)
        result = _Product(total.astype(acc.data.dtype).reshape(acc.data.shape), acc.dtype.scalar)
    result.onto = lambda other: _create_dot(target, original, a, b, other, precision, imprecise)
    return result


def _multiply(target: Target, type: str, precision: str, a: Array, b: Array, start: Array) -> Array:
    """Return start + a @ b.T, by the tensor core if the target has an instruction for it, or else by FMA."""
    scheme = DOT_SCHEMES[precision] if type == "fp32" else IEEE
    a, b, unit = a.astype(np.float32), b.astype(np.float32), target.modelled_unit
    multiplied = scheme.format.name if type == "fp32" else type
    tile = Dot(a.shape[1], b.shape[1], a.shape[2])
    has_instruction = target.instruction_for(multiplied, tile, toolchain.table_version()) is not None
    if not (target.splits if scheme.corrections else has_instruction):
        return fma_chain(a, b, start.astype(np.float32))
    if start.dtype == np.float16 and unit and unit.adding == "truncating":
        return accumulate(unit, FP16, a, b, start)
    return dot(target, plan_float32(target, scheme, tile), _FORMATS[type], a, b, start.astype(np.float32))


def _create_fma(original: Callable[..., TensorHandle], *operands: TensorHandle) -> TensorHandle:
    """Compute a fused multiply-add with one rounding. Before Triton 3.9 the interpreter rounds twice."""
    if not operands[-1].dtype.is_fp32():
        return original(*operands)
    with np.errstate(all="ignore"):
        return TensorHandle(fma(*(each.data for each in operands)), tl.float32)


def _cast(original: Callable[..., TensorHandle], x: TensorHandle, type: tl.dtype) -> TensorHandle:
    """Convert a tensor as a GPU does, which rounds to bfloat16 where the interpreter truncates."""
    if x.dtype.scalar.is_bf16() and type.scalar.is_fp32():
        return TensorHandle(_values(x), tl.float32)
    if x.dtype.scalar.is_fp32() and type.scalar.is_bf16():
        bits = round_to(x.data, BF16, "even").view(np.uint32)
        return TensorHandle((bits >> 16).astype(np.uint16), tl.bfloat16)
    return original(x, type)


def _values(x: TensorHandle) -> Array:
    """Return a tensor's values as floats. The interpreter keeps bfloat16 as integers."""
    return (x.data.astype(np.uint32) << 16).view(np.float32) if x.dtype.scalar.is_bf16() else x.data
