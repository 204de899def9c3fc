"""Which kernel PyTorch picks for `scaled_dot_product_attention`, and its fused backward pass.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
`PRIVATE_FAST_PATHS` is the feature of the private names that only stand in for a slower public function.
"""

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from dotwise.runtime.compat.feature import PRIVATE_FAST_PATHS, Feature, do_nothing

_CHOOSING = Feature("it has to guess which of PyTorch's kernels for attention it replaces")
_HANDING_BACK = Feature("a backward pass of attention that is short of memory takes unfused steps")

_allows_math = PRIVATE_FAST_PATHS.bind("torch._C._get_math_sdp_enabled", cuda.math_sdp_enabled)
_allows_flash = PRIVATE_FAST_PATHS.bind("torch._C._get_flash_sdp_enabled", cuda.flash_sdp_enabled)
_allows_efficient = PRIVATE_FAST_PATHS.bind(
    "torch._C._get_mem_efficient_sdp_enabled", cuda.mem_efficient_sdp_enabled
)


def allowed_kernels() -> tuple[bool, bool, bool]:
    """Return whether `sdpa_kernel` allows the unfused path, the flash kernel and the efficient one."""
    return _allows_math(), _allows_flash(), _allows_efficient()


@_CHOOSING.or_else(do_nothing)
def is_fused(*arguments: Any) -> bool | None:
    """Return whether PyTorch has a kernel for these arguments, or None if it cannot be asked."""
    choice = torch._fused_sdp_choice(*arguments[:6], scale=arguments[6], enable_gqa=arguments[7])
    return choice != torch._C._SDPBackend.MATH.value


@_HANDING_BACK.or_else(do_nothing)
def fused_backward(
    grad: Tensor,
    operands: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    saved: tuple[Tensor, Tensor],
    bias_grad: bool,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...] | None:
    """Run PyTorch's own kernel with no dropout, from the `saved` output and log-sum-exp."""
    aten, seed = torch.ops.aten, torch.zeros((), dtype=torch.int64, device="cpu")
    if not grad.is_cuda:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return kernel(grad, *operands, *saved, 0.0, causal, attn_mask=bias, scale=scale)
    kernel, wanted = aten._scaled_dot_product_efficient_attention_backward, [True, True, True, bias_grad]
    return kernel(grad, *operands, bias, *saved, seed, seed, 0.0, wanted, causal, scale=scale)
