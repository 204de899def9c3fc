"""`scaled_dot_product_attention`."""

from math import prod

import torch
from torch import Tensor

from dotwise.hardware.devices import locate
from dotwise.numerics.attention import FUSED
from dotwise.numerics.schemes import LEVELS, SCHEMES, lookup
from dotwise.ops.attention import autograd
from dotwise.ops.attention.arguments import Arguments, uncovered
from dotwise.ops.attention.call import Attention
from dotwise.ops.attention.operands import Operands
from dotwise.ops.attention.rivals import find_rival, guess_rival, puts_tokens_first
from dotwise.ops.attention.route import Rival, beyond_kernels, not_fused, too_small
from dotwise.ops.gemm.api import follows_autocast
from dotwise.ops.gemm.custom_op import knows
from dotwise.ops.gemm.lookup import PLAIN
from dotwise.runtime import compat, regions
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.settings import setting_in_force, torch_fp32_precision, will_do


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
    given = Arguments(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    given.check_types()
    if precision is not None and lookup(precision).name not in LEVELS and precision not in FUSED:
        raise ValueError(f"{not_fused(precision)}; use one of those, or a level as the precision")
    if follows_autocast(query, precision):
        return given.by_torch()
    batch = () if any(x.is_nested for x in given.tensors) else given.check()
    if reason := uncovered(given):
        if precision in SCHEMES:
            raise TypeError(f"scheme {precision!r} cannot take this query: {reason}; convert, or use a level")
        return _by_torch(given)
    if query.is_meta or not (query.numel() and value.numel()):
        return _by_torch(given)
    out = _attend(given, batch, precision)
    return _by_torch(given) if out is None else out


def _attend(given: Arguments, batch: tuple[int, ...], precision: str | None) -> Tensor | None:
    """None if the call is PyTorch's."""
    if precision in SCHEMES and (reason := beyond_kernels(given.operands(batch).problem())):
        raise ValueError(f"scheme {precision!r} cannot take this query, key and value: {reason}; use a level")
    compiling, device = torch.compiler.is_dynamo_compiling(), given.query.device
    if not compiling and is_eager(given):
        precision = precision or regions.precision_in_force()
        if is_small(given) and will_do(precision, setting_in_force(device.type, precision)):
            return None
        call = as_call(given, batch, find_rival(given))
        out = autograd.directly(call, call.route(precision))
        return None if out is None else shaped(out, batch, call.against)

    x, transformed = given.operands(batch), autograd.is_transformed()
    known = compiling or all(type(each) in PLAIN or knows(each) for each in given.tensors)
    if will_do(precision, torch_fp32_precision(device)) and (transformed or not known or _cannot_gain(x)):
        return None
    rival = guess_rival(given, device.type)
    if transformed or not known:
        with torch.autocast(device.type, enabled=False):
            return shaped(autograd.by_steps(x, precision), batch, rival)
    return shaped(autograd.by_operator(x, puts_tokens_first(given.query, rival), precision), batch, rival)


def _by_torch(given: Arguments) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        with torch.autocast(given.query.device.type, enabled=False):
            return given.by_torch()
    with compat.without_autocast():
        return past_the_drop_in(given.by_torch)


def _cannot_gain(x: Operands) -> bool:
    """For sizes that may be symbolic, and must then not be looked at."""
    small = too_small(x.query.shape[-2], prod(x.query.shape[:-1]) * x.key.shape[-2])
    return not _pays(x.query.device) or compat.surely(small)


@compat.read_while_tracing
def _pays(device: torch.device) -> bool:
    target = locate(device).target() if device.type == "cuda" else None
    return target is not None and target.rates is not None


def is_eager(given: Arguments) -> bool:
    """Whether the tensors are plain memory, and nothing traces or transforms the call."""
    if compat.count_dispatch_modes() or compat.jit_is_tracing() is not None or autograd.is_transformed():
        return False
    return all(type(x) in PLAIN and compat.has_memory(x) for x in given.tensors)


def is_small(given: Arguments) -> bool:
    """A quick test, of any tensors, that is true only of calls which no level routes."""
    query, key = given.query, given.key
    if query.is_nested or key.is_nested or query.ndim < 2 or key.ndim < 2:
        return True
    *batch, queries, _ = query.shape
    *others, keys, _ = key.shape
    return too_small(queries, max(prod(batch), prod(others)) * queries * keys)


def as_call(given: Arguments, batch: tuple[int, ...], rival: Rival) -> Attention:
    x = given.operands(batch)
    return Attention(x, None, puts_tokens_first(given.query, rival), rival, autograd.needs_gradients(x))


def shaped(out: Tensor, batch: tuple[int, ...], rival: Rival | None) -> Tensor:
    """As the caller expects it."""
    if out.ndim != len(batch) + 2:
        out = out.reshape(*batch, *out.shape[-2:])
    # Our backward pass needs the output, which a program may change in place after PyTorch's unfused path.
    return out.clone() if rival == "unfused" and out.requires_grad else out
