"""What lies behind a tensor: memory of its own, another tensor's, or none.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
`PRIVATE_FAST_PATHS` is the feature of the private names that only stand in for a slower public function.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dotwise.runtime.compat.feature import PRIVATE_FAST_PATHS, Feature

_VIEWS = Feature("autograd refuses some in-place changes to the product of a matrix and a vector")


def _public_has_storage(x: Tensor) -> bool:
    """Return whether a tensor has storage, by public functions alone."""
    try:
        x.untyped_storage()
    except RuntimeError:
        return False
    return True


_has_storage = PRIVATE_FAST_PATHS.bind("torch._C._has_storage", _public_has_storage)

is_batched = PRIVATE_FAST_PATHS.bind(
    "torch._C._functorch.is_legacy_batchedtensor", lambda x: not _has_storage(x)
)
"""Tells whether a tensor is one of the gradients of `is_grads_batched`."""

is_view = PRIVATE_FAST_PATHS.bind("torch.Tensor._is_view", lambda x: True)

reshaped = _VIEWS.bind("torch.ops.aten._unsafe_view", lambda x, shape: x.view(shape))
"""A function that reshapes a new result. Autograd forbids some in-place changes to an ordinary view."""

has_names: Callable[[Tensor], bool] = getattr(Tensor, "has_names", lambda x: False)
"""Tells whether a tensor has named dimensions, which newer releases of PyTorch have dropped."""


def has_memory(x: Tensor) -> bool:
    """Return False for a tensor that looks plain but wraps another, and for autograd's zeros."""
    return _has_storage(x) and x.data_ptr() != 0


def begin_alike(x: Tensor, y: Tensor) -> bool:
    """Return whether two tensors start at the same element of one storage, on "meta" too."""
    return x.untyped_storage() is y.untyped_storage() and bool(x.storage_offset() == y.storage_offset())


@Feature("only tensors in plain lists are found among a module's results").or_else(
    lambda tree: list(tree) if isinstance(tree, list | tuple) else [tree]
)
def leaves(tree: object) -> list:
    """Return all that nested lists, tuples, dicts and registered classes hold."""
    return torch.utils._pytree.tree_leaves(tree)
