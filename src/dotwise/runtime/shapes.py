"""Arithmetic on shapes and strides."""

from itertools import accumulate, zip_longest
from operator import mul
from typing import NamedTuple


class Strided(NamedTuple):
    """All that a plan needs of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True
    """Whether the first element's address is a multiple of 16 bytes."""


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1] if shape else ()


def is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Return whether a tensor's elements fill a stretch of memory, in any order of its dimensions."""
    steps = sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1)
    filled = accumulate((size for _, size in steps), mul, initial=1)
    return all(stride == before for (stride, _), before in zip(steps, filled, strict=False))


def element_span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return the number of elements from a tensor's first to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


def broadcast_batch(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the sizes to which these broadcast, or None if they do not."""
    if a == b or not b:
        return tuple(a)
    pairs = list(zip_longest(reversed(a), reversed(b), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def format_sizes(sizes: tuple[int, ...]) -> str:
    """Spell sizes as in "2x3x4"."""
    return "x".join(map(str, sizes))
