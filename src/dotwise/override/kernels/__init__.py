"""Raise the coarse dots of other libraries' Triton kernels, wherever float32's accuracy is asked for.

A dot is coarse if it is less accurate than float32, and to raise it is to give it that accuracy.

Triton compiles and caches each kernel as ever. One with a coarse dot gets a **twin**, which is compiled from
the same source with `tl_dot` in that dot's place, under a cache key of its own. Each launch picks one of the
two, in each thread. So no cache can serve the wrong binary, and all other kernels are compiled once.

Inductor launches most kernels past Triton, so each that may hold a dot gets a copy that goes through Triton.
A precision inside a compiled function cannot be seen at a launch. It puts a mark into the source of the
kernels that it covers, and those are always raised. FlexAttention needs other tiles too, which a launch
cannot change, so `flex.py` has Inductor write `tl_dot` into a marked kernel's source.
"""

from collections.abc import Iterable
from functools import cache
from importlib import import_module

from dotwise.hardware import toolchain
from dotwise.numerics.schemes import is_float32
from dotwise.runtime import fallback
from dotwise.runtime.choices import Choice
from dotwise.runtime.imports import after_import
from dotwise.runtime.level import KERNELS_OP, named_precision

ALWAYS_RAISE_MARK = "DOTWISE_HIGHEST"
"""A kernel whose source holds this word is always raised. Graphs that have a precision in them set it."""
FLEX_ATTENTION_MARK = "FLOAT32_PRECISION"
"""A word in the source of FlexAttention's kernels, which count as attention too."""

_is_installed = False


def prepare(asked: Iterable[Choice]) -> None:
    """Install the hooks for good, once Triton is imported, if one of these choices needs them."""
    if any(is_float32(x.precision) and (x.covers(KERNELS_OP) or x.covers("attention")) for x in asked):
        install()


@cache
def install() -> None:
    after_import("triton", _install)


def is_asked(source: str = "") -> bool:
    """Return whether a launch of the kernel with that source must have float32's accuracy now."""
    if ALWAYS_RAISE_MARK in source or is_float32(named_precision()):
        return True
    return FLEX_ATTENTION_MARK in source and is_float32(named_precision("attention"))


def remember_block() -> None:
    """Note the precision of a block that is ending, for kernels that only its backward pass launches."""
    if _is_installed:
        named_precision()


def _install(_: object) -> None:
    """Hook Triton's launches, now that it has been imported."""
    global _is_installed
    if shortfall := toolchain.triton_shortfall():
        fallback.warn_once(f"cannot raise the TF32 dots of Triton kernels: {shortfall}")
        return
    import_module("dotwise.override.kernels.launches").install()
    _is_installed = True
