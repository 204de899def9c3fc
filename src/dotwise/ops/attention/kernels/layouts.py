"""Lets one step serve the kernels in Triton and those in Gluon, where every tensor states its layout.

There a tile lies as the matrix unit gives it, which depends on its width. No value moves between layouts.
"""

from typing import Any

import triton
import triton.language as tl


@triton.constexpr_function
def row_layout(width: int) -> "Any":
    """In Gluon, of one value for each row of a tile that a group of four warps holds."""
    from triton.experimental.gluon import language as gl

    return gl.SliceLayout(1, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16]))


def beside(x: Any, other: Any, _semantic: Any = None) -> Any:
    """One value for each row, as they lie in `other`: a tile, or another such vector."""
    if (layout := getattr(other.type, "layout", None)) is None:
        return x
    return _semantic.convert_layout(
        x, layout if len(other.shape) == 1 else row_layout(other.shape[1].value), True
    )


def span(rows: Any, width: Any, _semantic: Any = None) -> Any:
    """The indices of these rows as they lie in a tile so wide, and those of its columns."""
    width = getattr(width, "value", width)
    if _semantic is None:
        return rows, tl.arange(0, width)
    if not hasattr(rows.type, "layout"):
        return tl.tuple([rows, _semantic.arange(0, width)])
    layout = row_layout(width)
    columns = _semantic.arange(0, width, type(layout)(0, layout.parent))
    return tl.tuple([_semantic.convert_layout(rows, layout, True), columns])


# The compiler passes `_semantic` to a builtin, and the interpreter does not.
for _builtin in (beside, span):
    _builtin.__triton_builtin__ = True  # type: ignore[union-attr]
