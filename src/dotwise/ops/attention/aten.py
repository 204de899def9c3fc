"""PyTorch's fused operators for attention, which compiled graphs, DTensor and torch.func call.

Either pass may be ours while the other is PyTorch's, since both save the same `lse`: each query's log-sum-exp
of its scores. Dropout is not the same, so a call with dropout stays PyTorch's here. `whole.py` writes our own
operator into a graph for those.

The drop-in may take the operators in `TAKEN`. Each is a `Taken`, with a parser and a quick test for small
calls. Those in `WATCHED` and `COUNTED` are only shown to the report. A parsed call has `x`, its query, key,
value, mask and options. A backward pass also has `saved`: the output, its `lse` and its gradient. If our
kernels run a call, `finish` gives their results the form that PyTorch's operator returns.

`surely` tests a condition for every value of its symbolic sizes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dotwise.numerics.attention import ATTENTION_SCHEMES
from dotwise.numerics.schemes import LEVELS
from dotwise.ops.attention import custom_op
from dotwise.ops.attention.baselines import KERNEL_WAS_CHOSEN, kernel_is_chosen
from dotwise.ops.attention.call import Attention, label_of
from dotwise.ops.attention.operands import Operands, Saved
from dotwise.ops.attention.problem import LOG_PITCH, Problem
from dotwise.ops.attention.rules import is_small, too_small
from dotwise.ops.base import Counted, Taken
from dotwise.runtime.compat import nodes, tracers
from dotwise.runtime.settings import flag_reader
from dotwise.runtime.shapes import round_up

EFFICIENT, ON_CPU = "_scaled_dot_product_efficient_attention", "_scaled_dot_product_flash_attention_for_cpu"

_LEFT = object()
"""The key in an autograd node's metadata which says that its backward pass stays with PyTorch."""


def left_alone(out: Tensor) -> Tensor:
    """Mark an output so that its backward pass is PyTorch's too, though that runs outside `sdpa_kernel`."""
    node: Any = out.grad_fn
    # A call of three dimensions has its batch taken off again.
    if node is not None and node.name().startswith("Squeeze"):
        node = node.next_functions[0][0]
    if node is not None:
        node.metadata[_LEFT] = True
    return out


def _is_chosen(backward: bool) -> bool:
    """Return whether the program has picked one of PyTorch's kernels, now or in the forward pass."""
    node: Any = nodes.running_node() if backward else None
    return kernel_is_chosen() or (node is not None and _LEFT in node.metadata)


def _flags(backward: bool, device_type: str) -> Callable[[], tuple]:
    """Return a function that reads all the settings which such a call's route depends on."""
    read = flag_reader(device_type)
    return lambda: (read(), _is_chosen(backward))


@dataclass(slots=True)
class _Fused(Attention):
    """A call of any of the four fused operators."""

    may_lack_keys = True
    """A program may call the backward pass with only some of the keys, as ring attention does."""

    def why_declined(self) -> str | None:
        if _is_chosen(self.saved is not None):
            return KERNEL_WAS_CHOSEN
        if self.x.dropout:
            return "PyTorch's fused operator draws its own dropout"
        if self.saved and any(each is None for each in self.saved[:3]):
            return "the output's gradient is undefined"
        if self.saved and self.saved.bias_grad and self.x.causal:
            return "the bias needs a gradient under a causal mask"
        query, key, value, mask = self.x[:4]
        if (
            not query.ndim == key.ndim == value.ndim == 4
            or not query.shape[0] == key.shape[0] == value.shape[0]
        ):
            return "the shapes do not fit"
        try:
            self.arguments()._replace(is_causal=False).check()
        except (TypeError, ValueError) as error:
            return str(error)
        if key.shape[1] != value.shape[1] or (mask is not None and mask.ndim != 4):
            return "the shapes do not fit"
        if self.saved and self.saved.lse.shape[-1] != self.problem.pitch:
            return "the forward pass has kept no log-sum-exp"
        return Attention.why_declined(self)

    def trace(self, precision: str | None) -> Any:
        if precision not in (None, *LEVELS, *ATTENTION_SCHEMES):
            return None
        small = too_small(self.problem.queries, self.problem.heads * self.problem.queries * self.problem.keys)
        if precision not in ATTENTION_SCHEMES and (not self.x.query.is_cuda or tracers.surely(small)):
            return None
        if self.saved:
            return self.finish(custom_op.backward(*self.x, *self.saved, precision))
        return self.finish(custom_op.forward(*self.x, self.tokens_first, precision))


@dataclass(slots=True)
class _Efficient(_Fused):
    """A pass of PyTorch's memory-efficient attention, which float32 takes on a GPU."""

    def finish(self, result: Any) -> Any:
        if self.saved:
            return *result[:3], result[3] if self.saved.bias_grad else None
        out, lse = result
        seed, offset = (out.new_empty((), dtype=torch.int64) for _ in range(2))
        if torch.version.hip:
            # ROCm's kernel does not pad it.
            lse = lse[..., : out.shape[-2]].contiguous()
        return out, lse if self.training else out.new_empty(*out.shape[:2], 0), seed, offset


@dataclass(slots=True)
class _OnCpu(_Fused):
    """A pass of PyTorch's flash attention for the CPU."""

    def why_declined(self) -> str | None:
        if self.x.query.shape[-1:] != self.x.value.shape[-1:]:
            return "PyTorch's operator takes heads of one size"
        return _Fused.why_declined(self)

    def finish(self, result: Any) -> Any:
        if self.saved:
            return result[:3]
        out, lse = result
        lse = lse[..., : out.shape[-2]].mT.clone(memory_format=torch.contiguous_format).mT
        return torch.empty_like(self.x.query).copy_(out), lse


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    keeps_lse: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> Attention:
    """Parse the arguments of the memory-efficient forward operator."""
    x = Operands(query, key, value, bias, dropout=dropout, causal=causal, scale=scale)
    # The baseline is PyTorch's fused kernel.
    return _Efficient(x, tokens_first=True, against="fused", training=keeps_lse)


def _efficient_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: list[bool],
    causal: bool = False,
    *,
    scale: float | None = None,
) -> Attention:
    """Parse the arguments of the memory-efficient backward operator."""
    saved = Saved(out, _padded(lse, query), grad, bias is not None and wanted[3])
    x = Operands(query, key, value, bias, dropout=dropout, causal=causal, scale=scale)
    return _Efficient(x, saved, tokens_first=True, against="fused")


def _on_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Attention:
    """Parse the arguments of the CPU's forward operator."""
    mask = attn_mask[None, None] if attn_mask is not None and attn_mask.ndim == 2 else attn_mask
    x = Operands(query, key, value, mask, dropout=dropout, causal=causal, scale=scale)
    return _OnCpu(x, tokens_first=True, against="fused")


def _on_cpu_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    *rest: Any,
    **options: Any,
) -> Attention:
    """Parse the arguments of the CPU's backward operator."""
    call = _on_cpu(query, key, value, *rest, **options)
    call.saved = Saved(out, _padded(lse, query), grad, bias_grad=False)
    return call


def _padded(lse: Tensor, query: Tensor) -> Tensor:
    """Pad a log-sum-exp that has one value for each query, as those of the CPU and of ROCm have."""
    if lse is None or lse.shape != query.shape[:-1] or not lse.ndim:
        return lse
    missing = round_up(lse.shape[-1], LOG_PITCH) - lse.shape[-1]
    return functional.pad(lse, (0, missing), value=inf) if missing else lse


def _is_small_backward(grad: Tensor, query: Tensor, key: Tensor, *_: object) -> bool:
    return is_small(query, key)


TAKEN = {
    EFFICIENT: Taken(_efficient, is_small, flags=partial(_flags, False)),
    f"{EFFICIENT}_backward": Taken(_efficient_backward, _is_small_backward, flags=partial(_flags, True)),
    ON_CPU: Taken(_on_cpu, is_small, flags=partial(_flags, False)),
    f"{ON_CPU}_backward": Taken(_on_cpu_backward, _is_small_backward, flags=partial(_flags, True)),
}


def _own(*arguments: Any) -> Attention:
    """Parse the arguments of `dotwise::attention` or `dotwise::attention_backward`."""
    return Attention(*custom_op.unpack(*arguments), precision=custom_op.precision_of(arguments[-1]))


WATCHED = dict.fromkeys(("attention", "attention_backward"), Taken(_own, lambda *_: False))


def _count(backward: bool, _: Any, *arguments: Any) -> Counted:
    """Describe for the report a call of flash or cuDNN attention, which only 16-bit floats take."""
    query, key, value = arguments[backward : backward + 3]
    problem = Problem(tuple(query.shape[:-2]), query.shape[-2], key.shape[-2], key.shape[-1], value.shape[-1])
    return Counted(
        label_of(query, key), problem.flops(backward), f"this kernel takes {query.dtype}", out_of_reach=False
    )


COUNTED: dict[str, Callable[..., Counted]] = {
    f"_scaled_dot_product_{name}_attention{'_backward' * backward}": partial(_count, backward)
    for name in ("flash", "cudnn")
    for backward in (False, True)
}
