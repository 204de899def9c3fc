"""A way to keep Triton from overlapping two dots that follow each other through one accumulator in a loop.

Some versions get that wrong on some targets, as the hardware table says. They overlap nothing in a loop that
also holds a dot for the older, synchronous instruction, so the second dot of a chain brings a tiny one along.
Each product then waits for the one before. The bits stay the same, and so does a loop with no such chain.
"""

from typing import Any

import triton
import triton.language as tl


class _Sum(tl.block_type):
    """The type of a dot's result. Triton compiles `tl_dot` anew for it, as for any other type of `acc`."""

    def mangle(self) -> str:
        return f"{super().mangle()}sum"


def mark_as_sum(x: Any, _semantic: Any = None) -> Any:
    """Give a dot's result the type by which a later `tl_dot` recognises it as its accumulator."""
    return x if _semantic is None else tl.tensor(x.handle, _Sum(x.dtype, x.type.shape))


def is_sum(x: Any, _semantic: Any = None) -> tl.constexpr:
    """Return whether x is the result of an earlier `tl_dot`."""
    return tl.constexpr(isinstance(getattr(x, "type", None), _Sum))


# The compiler passes `_semantic` to a builtin, and the interpreter does not.
for _builtin in (mark_as_sum, is_sum):
    _builtin.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def wait_for_each_dot() -> None:
    """Emit a tiny synchronous dot.

    Its assembly has side effects, so it is neither moved out of the loop nor dropped.
    """
    zero = tl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
    x = tl.full((16, 16), zero, tl.int32).to(tl.float16)
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.dot(x, x)], tl.float32, is_pure=False, pack=1)


@triton.jit
def hide_from_compiler(x: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tensor:
    """Return a dot's 32-bit sums unchanged, by a way that the compiler cannot see through."""
    if INTERPRETED:
        hidden = x * 1
    else:
        hidden = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=True, pack=1)
    return hidden
