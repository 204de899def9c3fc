"""The public function `scaled_dot_product_attention`.

A decision is the route of an eager call on plain tensors, and is cached. The baseline is the way that PyTorch
would take, fused or unfused, and it decides the output's strides. `past_the_drop_in` calls a function unseen
by our hooks. `regions` tracks the running modules to which `assign` has given a precision. `torch.compile`
takes the result of a `read_while_tracing` function as a constant.

`will_do` tells whether PyTorch's kernel is accurate enough under its present setting.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from dotwise.hardware.devices import locate
from dotwise.numerics.attention import ATTENTION_SCHEMES
from dotwise.numerics.schemes import LEVELS, lookup
from dotwise.ops.attention import autograd
from dotwise.ops.attention.arguments import Arguments, by_torch, why_uncovered
from dotwise.ops.attention.baselines import guess_baseline, puts_tokens_first
from dotwise.ops.attention.lookup import find_decision, shaped_output
from dotwise.ops.attention.operands import Operands
from dotwise.ops.attention.rules import beyond_kernels, is_small, too_small
from dotwise.ops.gemm.api import follows_autocast
from dotwise.ops.library import is_known_subclass
from dotwise.runtime import regions
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.compat import dynamo, flags, tracers
from dotwise.runtime.settings import torch_fp32_precision, will_do
from dotwise.runtime.signature import PLAIN_TENSOR_TYPES


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: str | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, at a precision.

    Args:
        precision: A level, which takes fused kernels where they beat PyTorch's, or the scheme "fp16x3" or
            "fp16x1". Either holds, gradients included, under autocast and whatever PyTorch's flags say. None
            follows both. A level hands all but dense float32 to PyTorch.
    """
    compiling = is_dynamo_compiling()
    given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if precision is None and not (compiling or regions.in_use) and _is_small_and_sound(*given):
        # Our checks would take as long as the call, so they run only to name what PyTorch has refused.
        try:
            return past_the_drop_in(by_torch, *given)
        except (RuntimeError, TypeError, IndexError):
            Arguments(*given).check_types()
            Arguments(*given).check()
            raise
    return _route(Arguments(*given), precision, compiling)


def _is_small_and_sound(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: Any, causal: Any, *_: Any
) -> bool:
    """Return whether a call is small, and has none of the mistakes that some of PyTorch's kernels let
    pass."""
    if type(value) is not Tensor or type(dropout) is not float or not 0 <= dropout <= 1 or value.is_nested:
        return False
    if type(query) is not Tensor or query.dtype is not torch.float32:
        return False
    small = is_small(query, key, causal=causal is True) and (mask is None or causal is False)
    return small and key.shape[-2:-1] == value.shape[-2:-1]


def _route(given: Arguments, precision: str | None, compiling: bool) -> Tensor:
    """Run a call by its route: on our kernels, through our operator, or by PyTorch's function."""
    query, mask = given.query, given.attn_mask
    if follows_autocast(query, precision):
        return given.by_torch()
    if precision is not None and lookup(precision).name not in LEVELS and precision not in ATTENTION_SCHEMES:
        raise ValueError(
            f"attention has the schemes {' and '.join(ATTENTION_SCHEMES)}, and not {precision!r}; "
            "use one of those, or a level as the precision"
        )
    if mask is not None and type(mask) not in PLAIN_TENSOR_TYPES:
        given.check_types()
        given = given.with_dense_mask()
    decision = None if compiling else find_decision(given, precision or regions.precision_in_force())
    if decision is None or (decision.route is None and precision in ATTENTION_SCHEMES):
        out = _attend(given, precision)
    else:
        out = None if decision.route is None else decision.run(given)
    if out is not None:
        return out
    if compiling or flags.any_autocast():
        with torch.autocast(query.device.type, enabled=False):
            return given.by_torch() if compiling else past_the_drop_in(given.by_torch)
    return past_the_drop_in(given.by_torch)


def _attend(given: Arguments, precision: str | None) -> Tensor | None:
    """Handle a call that is wrong, traced, transformed or wrapped. Return None if it is PyTorch's."""
    given.check_types()
    batch = () if any(x.is_nested for x in given.tensors) else given.check()
    if reason := why_uncovered(given):
        if precision in ATTENTION_SCHEMES:
            raise TypeError(f"scheme {precision!r} cannot take this query: {reason}; convert, or use a level")
        return None
    if given.query.is_meta or not (given.query.numel() and given.value.numel()):
        return None
    x, device, transformed = given.operands(batch), given.query.device, autograd.is_transformed()
    if precision in ATTENTION_SCHEMES and (reason := beyond_kernels(x.problem())):
        raise ValueError(f"scheme {precision!r} cannot take this query, key and value: {reason}; use a level")
    known = is_dynamo_compiling() or all(
        type(each) in PLAIN_TENSOR_TYPES or is_known_subclass(each) for each in given.tensors
    )
    if will_do(precision, torch_fp32_precision(device)) and (transformed or not known or _cannot_gain(x)):
        return None
    baseline = guess_baseline(given, device.type)
    if transformed or not known:
        with torch.autocast(device.type, enabled=False):
            return shaped_output(autograd.by_steps(x, precision), given.query, batch, baseline)
    return shaped_output(
        autograd.by_operator(x, puts_tokens_first(given.query, baseline), precision),
        given.query,
        batch,
        baseline,
    )


def _cannot_gain(x: Operands) -> bool:
    """Return whether the call surely gains nothing. Its sizes may be symbolic, and are then not looked at."""
    small = too_small(x.query.shape[-2], prod(x.query.shape[:-1]) * x.key.shape[-2])
    return not _pays(x.query.device) or tracers.surely(small)


@dynamo.read_while_tracing
def _pays(device: torch.device) -> bool:
    """Return whether the hardware table has rates for this device, without which no level splits."""
    target = locate(device).target() if device.type == "cuda" else None
    return target is not None and target.rates is not None
