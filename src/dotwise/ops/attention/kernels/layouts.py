"""Helpers that let one step serve both Triton and Gluon, where every tensor states its layout.

In Gluon a tile has the layout of a tensor core's accumulator, which depends on its width. No helper here
moves a value between threads.
"""

from typing import Any

import triton
import triton.language as tl


@triton.constexpr_function
def row_layout(width: int) -> "Any":
    """Return the Gluon layout of one value for each row of a warpgroup's tile."""
    from triton.experimental.gluon import language as gl

    return gl.SliceLayout(1, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16]))


def in_layout_of(x: Any, other: Any, _semantic: Any = None) -> Any:
    """Give a vector with one value for each row the layout that the rows have in `other`."""
    if (layout := getattr(other.type, "layout", None)) is None:
        return x
    return _semantic.convert_layout(
        x, layout if len(other.shape) == 1 else row_layout(other.shape[1].value), assert_trivial=True
    )


def tile_indices(rows: Any, width: Any, _semantic: Any = None) -> Any:
    """Return these row indices and the column indices, both in the layout of a tile of that width."""
    width = getattr(width, "value", width)
    if _semantic is None:
        return rows, tl.arange(0, width)
    if not hasattr(rows.type, "layout"):
        return tl.tuple([rows, _semantic.arange(0, width)])
    layout = row_layout(width)
    columns = _semantic.arange(0, width, type(layout)(0, layout.parent))
    return tl.tuple([_semantic.convert_layout(rows, layout, assert_trivial=True), columns])


# The compiler passes `_semantic` to a builtin, and the interpreter does not.
for _builtin in (in_layout_of, tile_indices):
    _builtin.__triton_builtin__ = True  # type: ignore[union-attr]
