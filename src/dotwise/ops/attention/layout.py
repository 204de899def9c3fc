"""Describe where the tensors of a pass lie, as its launches need to know.

A pipeline is a plan's compiled kernels with the sizes of one shape. `problem.batch[-1]` query heads share
each key head.
"""

from collections.abc import Sequence
from math import gcd

from torch import Tensor

from dotwise.ops.attention.problem import VECTOR_BYTES, Layout, Problem


def describe_layout(problem: Problem, inputs: Sequence[Tensor], tokens_first: bool) -> Layout:
    """Return the strides of a pipeline's inputs, and how its kernels can read the mask.

    The inputs are the query, key, value, mask and seed. A backward pass adds the output, its log-sum-exp and
    its gradient. With `tokens_first`, the results are to have each token's heads side by side.
    """
    query, key, value, mask, _, *saved = inputs
    group = problem.batch[-1]

    def strides(x: Tensor, shared: bool = False) -> tuple[int, ...]:
        """Return the strides of two batch dimensions, key heads, heads in a group, tokens and channels.

        A `shared` tensor has one head for each group of query heads.
        """
        *outer, head, token, step = [
            y if size > 1 else 0 for size, y in zip(x.shape, x.stride(), strict=True)
        ]
        return (0, *outer)[-2:] + ((head, 0) if shared else (head * group, head)) + (token, step)

    mask_strides: tuple[int, ...] = (0,) * 6
    is_aligned = False
    if problem.mask:
        mask_strides, vector = strides(mask), VECTOR_BYTES // mask.element_size()
        is_aligned = (
            mask.data_ptr() % VECTOR_BYTES == 0 and gcd(*mask_strides[:-1], problem.keys) % vector == 0
        )
    out_and_grad = saved[::2]
    return Layout(
        strides(query)[:-1],
        strides(key, shared=True)[:-1],
        strides(value, shared=True)[:-1],
        mask_strides,
        "strided" if mask_strides[-1] != 1 else "vectors" if is_aligned else "adjacent",
        tokens_first,
        *(strides(each)[:-1] for each in out_and_grad),
    )
