"""The tensors of a call, in the one form that everything under the public functions takes.

With `tokens_first`, a result has each token's heads side by side in memory.
"""

from typing import NamedTuple

from torch import Tensor

from dotwise.ops.attention.problem import MaskKind, Problem


class Operands(NamedTuple):
    """A call's tensors, of four or five dimensions, and its options. Keys and values have the same heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    """A mask with as many dimensions as the query, which broadcasts to the scores."""
    seed: Tensor | None = None
    """A tensor of one int64, if there is dropout."""
    dropout: float = 0.0
    causal: bool = False
    scale: float | None = None

    @property
    def factor(self) -> float:
        """The factor on the scores."""
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def gain(self) -> float:
        """The factor on the weights that dropout keeps."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def problem(self, bias_grad: bool = False) -> Problem:
        """Return the call as numbers, which is all that routes and plans look at."""
        *batch, heads, queries, size = self.query.shape
        *_, key_heads, keys, value_size = self.value.shape
        mask: MaskKind | None = None
        if self.mask is not None:
            mask = "bias" if self.mask.is_floating_point() else "boolean"
        sizes = (1, *batch, key_heads, heads // key_heads if key_heads else 0)[-4:]
        return Problem(sizes, queries, keys, size, value_size, self.causal, mask, self.dropout, bias_grad)


class Saved(NamedTuple):
    """What a backward pass needs besides the operands."""

    out: Tensor
    lse: Tensor
    """Each query's log-sum-exp, padded to `Problem.pitch`."""
    grad: Tensor
    bias_grad: bool
    """Whether the mask's gradient is wanted. It is given for every score, not summed."""


def result_layouts(x: Operands, saved: Saved | None, tokens_first: bool) -> list[tuple[tuple, tuple]]:
    """Return the shape and the strides of each result. Sizes may be symbolic."""
    heads, problem = x.query.shape[:-2], x.problem()
    if saved is None:
        out = _layout((*heads, problem.queries, problem.value_size), tokens_first)
        return [out, _layout((*heads, problem.pitch), tokens_first=False)]
    scores = _layout((*heads, 0, 0), tokens_first=False)
    if saved.bias_grad:
        scores = (
            (*heads, problem.queries, problem.keys),
            _layout((*heads, problem.queries, problem.bias_pitch), tokens_first=False)[1],
        )
    return [*(_layout(tuple(each.shape), tokens_first) for each in x[:3]), scores]


def _layout(shape: tuple, tokens_first: bool) -> tuple[tuple, tuple]:
    """Return the shape with dense strides, in which heads and tokens swap places if `tokens_first`."""
    order, strides, span = list(range(len(shape))), [0] * len(shape), 1
    if tokens_first:
        order[-3], order[-2] = order[-2], order[-3]
    for axis in reversed(order):
        strides[axis], span = span, span * shape[axis]
    return shape, tuple(strides)
