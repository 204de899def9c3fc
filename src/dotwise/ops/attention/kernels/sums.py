"""A sum over tokens of weights times a streamed operand: its scale, and the guard's test of its rows.

Each row of each block of weights gets a scale of its own. The sum follows it by powers of two.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.addressing import Head, filled, locate_chunk
from dotwise.ops.attention.kernels.layouts import beside, span
from dotwise.split.pieces import ROW_TOP, cut, magnitude_bits, power_of_two, shift_for

# A block's scale stays within this of the blocks before it, so that their sum cannot overflow.
LEAST_BLOCK = tl.constexpr(2.0**-50)
TINY = tl.constexpr(2.0**-126)


class Sum(NamedTuple):
    chunks: Any
    unit: Any
    """What 1 stands for in each row, apart from the operand's own units."""
    mass: Any
    """Each block's largest weight, added up."""


class Term(NamedTuple):
    """A block of weights, ready to join a sum."""

    pieces: Any
    ratio: Any
    """The factor on the sum so far."""
    unit: Any
    mass: Any
    """These two are the new sum's."""


@triton.jit
def start_sum(tokens: tl.tensor, CHANNELS: tl.constexpr) -> Sum:
    rows, channels = span(tokens, CHANNELS.width)
    chunks = ()
    for _ in tl.static_range(tl.constexpr(CHANNELS.chunks)):
        chunks = chunks + (filled(rows[:, None] + channels[None, :], 0.0),)
    return Sum(chunks, filled(tokens, TINY), filled(tokens, 0.0))


@triton.jit
def shift_block(before: Sum, carry: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """The power of two that scales a block with this largest weight."""
    return shift_for(magnitude_bits(tl.maximum(largest, before.mass * carry * LEAST_BLOCK)))


@triton.jit
def scaled_term(
    before: Sum,
    carry: tl.tensor,
    largest: tl.tensor,
    shift: tl.tensor,
    scaled: tl.tensor,
    SCHEME: tl.constexpr,
) -> Term:
    """From the weights times 2^shift. The sum so far is to be multiplied by `carry`."""
    ratio = beside(before.unit * power_of_two(shift) * carry, before.chunks[0])
    return Term(cut(scaled, SCHEME), ratio[:, None], power_of_two(-shift), before.mass * carry + largest)


@triton.jit
def make_term(before: Sum, carry: tl.tensor, weights: tl.tensor, SCHEME: tl.constexpr) -> Term:
    largest = tl.max(tl.abs(weights), 1)
    shift = shift_block(before, carry, largest)
    return scaled_term(before, carry, largest, shift, weights * power_of_two(shift)[:, None], SCHEME)


@triton.jit
def store_sum(
    head: Head,
    tokens: tl.tensor,
    total: Sum,
    units: tl.tuple,
    factor: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Store each row times its factor. Returns whether it is finite, and large beside what is faint."""
    widest = tl.max(units[0])
    for chunk in tl.static_range(1, len(units)):
        widest = tl.maximum(widest, tl.max(units[chunk]))
    unit, factor = beside(total.unit, total.chunks[0])[:, None], beside(factor, total.chunks[0])[:, None]
    strength, size = filled(tokens, 0.0), filled(tokens, 0.0)
    for chunk in tl.static_range(len(units)):
        rows = total.chunks[chunk] * unit * factor * units[chunk][None, :]
        pointers, inside = locate_chunk(head, tokens, chunk, CHANNELS)
        tl.store(pointers, rows, inside)
        shares = units[chunk] * invert(tl.maximum(widest, TINY))
        strength = tl.maximum(
            strength, beside(tl.max(tl.abs(total.chunks[chunk]) * shares[None, :], 1), tokens)
        )
        size += beside(tl.sum(tl.abs(rows), 1), tokens)
    loss = (
        total.mass * invert(total.unit) * tl.where(widest == 0, 0.0, FORM.scheme.loss * BLOCK * 2.0**-ROW_TOP)
    )
    return (loss <= strength * FORM.share) & (size < float("inf"))


@triton.jit
def invert(power: tl.tensor) -> tl.tensor:
    """1 over a power of two."""
    return power_of_two(-(magnitude_bits(power) >> 23) + 127)
