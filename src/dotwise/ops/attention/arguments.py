"""The arguments of `scaled_dot_product_attention`: their checks, and their conversion to `Operands`."""

import sys
from math import lcm
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dotwise.ops.attention.operands import Operands
from dotwise.ops.gemm.arguments import check_alike, check_tensors
from dotwise.runtime.shapes import broadcast_batch


class Arguments(NamedTuple):
    """The arguments of PyTorch's function, by its names."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[:3] if self.attn_mask is None else (*self[:3], self.attn_mask)

    def by_torch(self) -> Tensor:
        """Run the call by PyTorch's own function."""
        return by_torch(*self)

    def with_dense_mask(self) -> "Arguments":
        """Return the arguments with an ordinary mask in place of PyTorch's `CausalBias`, which holds no
        values."""
        module, mask = sys.modules.get("torch.nn.attention.bias"), self.attn_mask
        if module is None or not isinstance(mask, module.CausalBias) or self.is_causal:
            return self
        if mask.variant == module.CausalVariant.UPPER_LEFT or mask.seq_len_q == mask.seq_len_kv:
            return self._replace(attn_mask=None, is_causal=True)
        seen = torch.ones(mask.seq_len_q, mask.seq_len_kv, dtype=torch.bool, device=self.query.device)
        return self._replace(attn_mask=seen.tril(mask.seq_len_kv - mask.seq_len_q))

    def check_types(self) -> None:
        check_tensors(query=self.query, key=self.key, value=self.value)
        if self.attn_mask is not None:
            check_tensors(attn_mask=self.attn_mask)
        for name, flag in (("is_causal", self.is_causal), ("enable_gqa", self.enable_gqa)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be a bool, not {type(flag).__name__}")
        for name, number in (
            ("dropout_p", self.dropout_p),
            ("scale", 1 if self.scale is None else self.scale),
        ):
            if not isinstance(number, Real) and not (isinstance(number, Tensor) and number.ndim == 0):
                raise TypeError(f"{name} must be a number, not {type(number).__name__}")

    def check(self) -> tuple[int, ...]:
        """Check dense tensors, and return the result's sizes before the tokens."""
        query, key, value, mask = self[:4]
        check_alike("query", query, "key", key)
        check_alike("query", query, "value", value)
        if not query.is_floating_point():
            raise TypeError(f"query, key and value must be floating point, not {query.dtype}")
        if not 0 <= self.dropout_p <= 1:
            raise ValueError(f"dropout_p must be from 0 to 1, not {self.dropout_p}")
        if mask is not None and mask.device != query.device:
            raise ValueError(
                f"query is on {query.device} but attn_mask is on {mask.device}; move one with .to()"
            )
        if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise TypeError(f"attn_mask must be torch.bool or {query.dtype}, not {mask.dtype}")
        if mask is not None and self.is_causal:
            raise ValueError(
                "attn_mask cannot be given with is_causal=True; put the causal cut into the mask"
            )
        return self._batch()

    def _batch(self) -> tuple[int, ...]:
        """Check that the shapes fit together, and return the broadcast sizes before the tokens."""
        query, key, value = shapes = [tuple(each.shape) for each in self[:3]]
        for name, shape in zip(self._fields, shapes, strict=False):
            if len(shape) < 2 + self.enable_gqa:
                parts = "heads, " * self.enable_gqa + "tokens, channels"
                raise ValueError(f"{name} has shape {shape}, and must be (..., {parts})")
        if query[-1] != key[-1]:
            raise ValueError(f"query has heads of size {query[-1]} but key has {key[-1]}; they must agree")
        if key[-2] != value[-2]:
            raise ValueError(f"key has {key[-2]} tokens but value has {value[-2]}; they must agree")
        scores = self._broadcast(query[:-2], "key", key[:-2])
        if self.attn_mask is not None:
            given, whole = tuple(self.attn_mask.shape), (*scores, query[-2], key[-2])
            if broadcast_batch(given, whole) != whole:
                raise ValueError(
                    f"attn_mask of shape {given} does not broadcast to the scores' shape {whole}"
                )
        return self._broadcast(scores, "value", value[:-2])

    def _broadcast(self, batch: tuple[int, ...], name: str, own: tuple[int, ...]) -> tuple[int, ...]:
        """Broadcast the `batch` so far with the `own` leading sizes of the argument of that name."""
        if self.enable_gqa and own[-1] != batch[-1] and (own[-1] == 0 or batch[-1] % own[-1]):
            raise ValueError(f"with enable_gqa, {name}'s {own[-1]} heads must divide query's {batch[-1]}")
        if (found := broadcast_batch(batch, (*own[:-1], 1) if self.enable_gqa else own)) is None:
            advice = "" if self.enable_gqa else "; for grouped heads, pass enable_gqa=True"
            raise ValueError(f"{name}'s batch and heads {own} do not broadcast with query's {batch}{advice}")
        return found

    def operands(self, batch: tuple[int, ...]) -> Operands:
        """Return the tensors as differentiable views of four or five dimensions, as the kernels take them.

        `batch` is what `check` has returned. Dropout's seed is drawn later.
        """
        query, key, value, mask = self[:4]
        *outer, heads = (1, 1, *batch)[-max(len(batch), 2) :]
        key_heads, value_heads = (each.shape[-3] if each.ndim > 2 else 1 for each in (key, value))
        shared = key_heads if key_heads == value_heads else lcm(key_heads, value_heads)
        query = _spread(query, outer, heads)
        key = _spread(key, outer, shared)
        value = _spread(value, outer, shared)
        if mask is not None and mask.ndim < query.ndim:
            mask = mask[(None,) * (query.ndim - mask.ndim)]
        scale = None if self.scale is None else float(self.scale)
        found = Operands(
            query, key, value, mask, dropout=float(self.dropout_p), causal=self.is_causal, scale=scale
        )
        return found if query.ndim <= 5 else merge_leading(found, 5)


def by_torch(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: Any, causal: Any, scale: Any, grouped: Any
) -> Tensor:
    """Call PyTorch's function with all arguments by position, though it takes the last two by name."""
    return functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped
    )


def merge_leading(x: Operands, rank: int) -> Operands:
    """Merge the leading dimensions, so that `rank` dimensions are left. That may copy."""
    count, mask = x.query.ndim - rank + 1, x.mask
    if mask is not None and any(size != 1 for size in mask.shape[:count]):
        mask = mask.expand(*x.query.shape[:count], *mask.shape[count:])
    query, key, value = (each.flatten(0, count - 1) for each in x[:3])
    return Operands(query, key, value, None if mask is None else mask.flatten(0, count - 1), *x[4:])


def _spread(x: Tensor, outer: list[int], heads: int) -> Tensor:
    """Broadcast a tensor to these batch sizes and this number of heads. Grouped heads are repeated."""
    if tuple(x.shape[:-2]) == (*outer, heads):
        return x
    if x.ndim > 2 and x.shape[-3] != 1 and x.shape[-3] != heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    return x.expand(*outer, heads, -1, -1)


def why_uncovered(given: Arguments) -> str | None:
    """Return why these arguments are PyTorch's at any precision, or None."""
    for x in given.tensors:
        if x.is_nested or x.layout != torch.strided:
            return "only dense tensors are routed"
    if given.query.dtype != torch.float32:
        return f"only float32 is routed, and this is {given.query.dtype}"
    return None
