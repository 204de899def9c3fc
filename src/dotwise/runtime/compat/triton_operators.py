"""The operators by which a compiled graph holds a user's Triton kernel, or FlexAttention.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

from collections.abc import Callable
from typing import Any

from dotwise.runtime.compat.feature import Feature

_MARKING = Feature("a precision that is set inside a compiled function does not reach its Triton kernels")

USER_KERNELS = ("triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional")
FLEX_ATTENTION = ("flex_attention", "flex_attention_backward")


@_MARKING.or_else(lambda options, replace: options)
def with_kernel_replaced(options: dict[str, Any], replace: Callable[[Any], Any]) -> dict[str, Any]:
    """Return the keyword arguments of one of `USER_KERNELS`, with its kernel passed through `replace`."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    kernel = replace(kernel_side_table.get_kernel(options["kernel_idx"]))
    return options | {"kernel_idx": kernel_side_table.add_kernel(kernel)}
