"""The code that `tl_dot` compiles to.

Every branch is taken at compile time, and most calls are one `tl.dot`. `CALL` holds the types of the
operands, the sums and the result, and the plan that was made for the target. Its `given` is the type that
`tl.dot` gets.

A plan is `unchained` where Triton would miscompile two dots through one accumulator, so they are kept apart.
Such a plan marks its result, so that `is_sum` knows it when it comes back as an accumulator. A plan is
`guarded` if it scales the tiles, and takes FMA where they could overflow.
"""

import triton
import triton.language as tl

from dotwise.language.call import read_call
from dotwise.language.chains import hide_from_compiler, is_sum, mark_as_sum, wait_for_each_dot
from dotwise.language.guard import (
    SCALE,
    UNSCALE,
    could_overflow,
    cut_in_pairs,
    multiply_term_by_term,
)
from dotwise.language.rounding import convert, round_bits, round_or_nan
from dotwise.language.tiles import column_halves, first_columns, pad, resized_shape


@triton.jit
def lower(
    a: tl.tensor, b: tl.tensor, input_precision: tl.constexpr, acc: tl.tensor, out_dtype: tl.constexpr
) -> tl.tensor:
    """Compute `tl_dot`: convert and pad the tiles, multiply them by the call's plan, and trim the result."""
    CALL: tl.constexpr = read_call(a, b, input_precision, acc, out_dtype)
    N: tl.constexpr = b.shape[-1]
    if CALL.plan.unchained and is_sum(acc):
        wait_for_each_dot()
    if a.dtype != b.dtype and not CALL.operands.is_fp8():
        a, b = convert(a, CALL.operands, CALL.interpreted), convert(b, CALL.operands, CALL.interpreted)
    if a.shape[-1] < CALL.plan.dot.k:
        a, b = pad(a, AXIS=-1, SIZE=CALL.plan.dot.k), pad(b, AXIS=-2, SIZE=CALL.plan.dot.k)
    if CALL.plan.dot.n > N:
        b = pad(b, AXIS=-1, SIZE=CALL.plan.dot.n)
    if acc is not None:
        if acc.dtype != CALL.sums:
            acc = convert(acc, CALL.sums, CALL.interpreted)
        if CALL.plan.dot.n > N:
            acc = pad(acc, AXIS=-1, SIZE=CALL.plan.dot.n)

    if CALL.plan.mode is None:
        total = multiply_by_fma(a, b, acc, CALL)
    elif CALL.plan.guarded:
        total = multiply_guarded(a, b, acc, CALL)
    else:
        total = multiply(a, b, acc, CALL)

    if CALL.plan.unchained and acc is None:
        # The compiler would fold `acc += tl_dot(...)` into the dot, and so make a chain.
        total = hide_from_compiler(total, CALL.interpreted)
    if CALL.plan.dot.n > N:
        total = first_columns(total, N)
    if CALL.result != CALL.sums:
        total = convert(total, CALL.result, CALL.interpreted)
    if CALL.plan.unchained:
        total = mark_as_sum(total)
    return total


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, acc: tl.tensor, CALL: tl.constexpr) -> tl.tensor:
    """Multiply the tiles with `tl.dot`, cutting them into pieces first if the plan says so."""
    if CALL.plan.cut is not None:
        total = multiply_pieces(cut(a, CALL), cut(b, CALL), acc, CALL)
    elif CALL.given == CALL.operands:
        total = tl.dot(a, b, acc, CALL.plan.mode, out_dtype=CALL.sums)
    else:
        total = multiply_as_float32(a, b, acc, CALL)
    return total


@triton.jit
def multiply_guarded(a: tl.tensor, b: tl.tensor, acc: tl.tensor, CALL: tl.constexpr) -> tl.tensor:
    """Multiply the scaled tiles on the tensor cores, or by FMA where they could overflow."""
    total = tl.zeros(resized_shape(a.shape, -1, b.shape[-1]), tl.float32) if acc is None else acc
    is_huge = could_overflow(a, b)
    if is_huge:
        total = multiply_term_by_term(a, b, total)
    # Triton does not pipeline the loads of a dot that stands in a branch, so this one always runs.
    if CALL.interpreted:
        scaled = multiply(a * SCALE, b * SCALE, None, CALL)
    else:
        scaled = multiply_pieces(cut_in_pairs(a * SCALE), cut_in_pairs(b * SCALE), None, CALL)
    return tl.where(is_huge, total, tl.fma(scaled, UNSCALE, total))


@triton.jit
def cut(x: tl.tensor, CALL: tl.constexpr) -> tl.tuple:
    """Return the scheme's pieces of x, largest first.

    Rounding keeps NaN, and turns no finite value into Inf.
    """
    BITS: tl.constexpr = CALL.plan.cut.format.bits
    # Past the format's largest value, a piece that is rounded up could be Inf, or make the pieces' sum so.
    huge = tl.abs(x) > CALL.plan.cut.format.largest
    pieces = ()
    for index in tl.static_range(len(CALL.plan.cut.roundings)):
        truncated = round_bits(x, BITS, "truncate")
        rest = tl.where(huge, truncated, x)
        if CALL.plan.cut.roundings[index] == "truncate":
            piece = truncated
        elif CALL.given == tl.bfloat16:
            piece = rest.to(tl.bfloat16)
        else:
            piece = round_or_nan(rest, BITS, tl.constexpr(CALL.plan.cut.roundings[index]))
        pieces = pieces + (piece,)
        x -= piece.to(tl.float32)
    return pieces


@triton.jit
def multiply_pieces(a: tl.tuple, b: tl.tuple, acc: tl.tensor, CALL: tl.constexpr) -> tl.tensor:
    """Add up the products in the order of Triton's own split modes: the corrections, the main product, and
    acc."""
    COUNT: tl.constexpr = len(CALL.plan.cut.corrections)
    if COUNT == 0:
        total = tl.dot(a[0], b[0], acc, CALL.plan.mode)
    else:
        total = tl.zeros(resized_shape(a[0].shape, -1, b[0].shape[-1]), tl.float32)
        for index in tl.static_range(COUNT):
            x, y = a[CALL.plan.cut.corrections[index][0]], b[CALL.plan.cut.corrections[index][1]]
            total = tl.dot(x, y, total, CALL.plan.mode)
        if not CALL.plan.guarded:
            # What Inf leaves over is NaN. The main product alone says where Inf and NaN belong.
            total = tl.where(tl.abs(total) < float("inf"), total, 0.0)
        total = tl.dot(a[0], b[0], total, CALL.plan.mode)
        if acc is not None:
            total += acc
    return total


@triton.jit
def multiply_as_float32(a: tl.tensor, b: tl.tensor, acc: tl.tensor, CALL: tl.constexpr) -> tl.tensor:
    """Multiply a type that has no dot here: bfloat16 in the interpreter, and int8 before sm_80."""
    a, b = convert(a, tl.float32, CALL.interpreted), convert(b, tl.float32, CALL.interpreted)
    total = tl.dot(a, b, None, "ieee").to(CALL.sums)
    if acc is not None:
        total += acc
    return total


@triton.jit
def multiply_by_fma(a: tl.tensor, b: tl.tensor, acc: tl.tensor, CALL: tl.constexpr) -> tl.tensor:
    """Multiply by one chain of FMA along K that starts from acc, as an "ieee" dot does."""
    a, b = convert(a, CALL.sums, CALL.interpreted), convert(b, CALL.sums, CALL.interpreted)
    if CALL.plan.cut is not None:
        a, b = cut(a, CALL)[0], cut(b, CALL)[0]
    start = tl.zeros(resized_shape(a.shape, -1, b.shape[-1]), CALL.sums) if acc is None else acc
    return chain(a, tl.trans(b), start)


@triton.jit
def chain(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return total + a @ b.T, by fused multiply-adds in the order of K."""
    if a.shape[-1] > 1:
        x, y = column_halves(a), column_halves(b)
        total = chain(x[1], y[1], chain(x[0], y[0], total))
    elif total.dtype.is_int():
        total += a * tl.trans(b)
    else:
        total = tl.fma(a, tl.trans(b), total)
    return total
