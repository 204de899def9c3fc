"""The operators by which a measured report breaks its other work down.

Each gets a hook, so arithmetic and copies, which are too many, stay together as the rest. A `Counted`
describes for the report a call that dotwise never takes.
"""

from functools import partial
from typing import Any

from dotwise.ops.base import Counted, Operator
from dotwise.ops.names import OTHER_OPERATORS

_WITH_BACKWARD = (
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "cudnn_batch_norm", "native_dropout"),
    *("gelu", "silu", "max_pool2d_with_indices", "upsample_nearest2d", "upsample_bilinear2d"),
)
_ALONE = (
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data", "relu", "relu_"),
    *("threshold_backward", "embedding_dense_backward", "index_select", "index_add_", "scatter_add_"),
)


def _count(name: str, *_: Any) -> Counted:
    """Describe a call by its operator alone. With no label, it gets no row of its own."""
    return Counted(label="", flops=0, why=name, out_of_reach=False)


_NAMES = [*_ALONE, *(name + way for name in _WITH_BACKWARD for way in ("", "_backward"))]
RECORD = Operator(OTHER_OPERATORS, counted={name: partial(_count, name) for name in _NAMES})
