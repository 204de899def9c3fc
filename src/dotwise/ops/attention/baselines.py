"""What PyTorch itself would do with a call of `scaled_dot_product_attention`.

That way is the baseline, which our kernels must beat: a fused kernel, or unfused products and a softmax.
"""

import torch
from torch.backends import cuda

from dotwise.ops.attention.arguments import Arguments
from dotwise.ops.attention.rules import Baseline
from dotwise.runtime.compat import sdpa

FUSES_MORE = torch.__version__ >= "2.14"
"""Whether PyTorch's fused kernels take three dimensions, and grouped heads of float32."""

KERNEL_WAS_CHOSEN = "the program has chosen PyTorch's kernel, as with sdpa_kernel"


def kernel_is_chosen() -> bool:
    """Return whether the program has switched any of PyTorch's kernels for attention off."""
    return False in sdpa.allowed_kernels()


def only_unfused() -> bool:
    """Return whether the program has switched all of PyTorch's fused kernels off."""
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


def find_baseline(given: Arguments) -> Baseline:
    """Ask PyTorch which way it would take, for plain tensors that have passed the checks."""
    # With no unfused path to end at, PyTorch's choice may raise.
    if not cuda.math_sdp_enabled():
        return "fused"
    # A negated view would be copied on its way to PyTorch's choice, and lose its strides and its gradient.
    if any(x.is_neg() for x in given.tensors) or (fused := sdpa.is_fused(*given)) is None:
        return guess_baseline(given, given.query.device.type)
    return "fused" if fused else "unfused"


def guess_baseline(given: Arguments, device_type: str) -> Baseline:
    """Tell which way PyTorch would take by its rules, for tensors that stand for others or for another
    device."""
    query, key, value, mask = given[:4]
    if FUSES_MORE and query.ndim == key.ndim == value.ndim == 3:
        query, key, value = query[None], key[None], value[None]
        mask = mask if mask is None else mask[(None,) * (4 - mask.ndim)]
    if not (query.ndim == key.ndim == value.ndim == 4 and query.shape[0] == key.shape[0] == value.shape[0]):
        return "unfused"
    size, grouped = query.dtype.itemsize, query.shape[1] != key.shape[1]
    if key.shape[1] != value.shape[1] or any(x.stride(-1) != 1 for x in given[:3]):
        return "unfused"
    if device_type == "cpu":
        plain = mask is None or (mask.ndim in (2, 4) and not mask.requires_grad)
        fits = plain and not given.dropout_p and query.shape[-1] == value.shape[-1]
        fits = fits and (given.enable_gqa or not grouped)
    else:
        fits = size <= 4 and query.shape[-1] % 4 == 0 and value.shape[-1] % 4 == 0
        fits = (
            fits
            and (mask is None or mask.stride(-1) == 1)
            and (not grouped or ((size == 2 or FUSES_MORE) and given.enable_gqa))
        )
    return "fused" if fits else "unfused"


def puts_tokens_first(query: torch.Tensor, baseline: Baseline) -> bool:
    """Return whether PyTorch's output has each token's heads side by side. Programs may `view` it."""
    return baseline == "fused" and (query.is_cuda or query.stride(-2) > query.stride(-3))
