"""Describe where the tensors of a pass lie, as its launches need to know."""

from collections.abc import Sequence
from math import gcd

from torch import Tensor

from dotwise.ops.attention.problem import VECTOR_BYTES, Layout, Problem


def describe(problem: Problem, inputs: Sequence[Tensor], tokens_first: bool) -> Layout:
    """Describe the layout of a pipeline's inputs."""
    group, mask = problem.batch[-1], inputs[3]

    def strides(x: Tensor, shared: bool = False) -> tuple[int, ...]:
        *outer, head, token, step = [
            y if size > 1 else 0 for size, y in zip(x.shape, x.stride(), strict=True)
        ]
        return (0, *outer)[-2:] + ((head, 0) if shared else (head * group, head)) + (token, step)

    masked: tuple[int, ...] = (0,) * 6
    whole = False
    if problem.mask:
        masked, vector = strides(mask), VECTOR_BYTES // mask.element_size()
        whole = mask.data_ptr() % VECTOR_BYTES == 0 and gcd(*masked[:-1], problem.keys) % vector == 0
    return Layout(
        strides(inputs[0])[:-1],
        strides(inputs[1], shared=True)[:-1],
        strides(inputs[2], shared=True)[:-1],
        masked,
        "strided" if masked[-1] != 1 else "vectors" if whole else "adjacent",
        tokens_first,
        *(strides(each)[:-1] for each in inputs[5::2]),
    )
