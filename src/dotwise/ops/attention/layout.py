"""Describe where the tensors of a pass lie, as its launches need to know."""

from collections.abc import Sequence

from torch import Tensor

from dotwise.ops.attention.problem import VECTOR_BYTES, Layout, Problem


def describe(problem: Problem, inputs: Sequence[Tensor], tokens_first: bool) -> Layout:
    """Of a pipeline's inputs."""
    group, mask = problem.batch[-1], inputs[3]

    def strides(x: Tensor, shared: bool = False) -> tuple[int, ...]:
        *outer, head, token, step = (
            stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)
        )
        return (0, *outer)[-2:] + ((head, 0) if shared else (head * group, head)) + (token, step)

    masked = strides(mask) if problem.mask else (0,) * 6
    vector = VECTOR_BYTES // mask.element_size()
    whole = mask.data_ptr() % VECTOR_BYTES == 0 and not any(
        each % vector for each in (*masked[:-1], problem.keys)
    )
    return Layout(
        strides(inputs[0])[:-1],
        strides(inputs[1], shared=True)[:-1],
        strides(inputs[2], shared=True)[:-1],
        masked,
        "strided" if masked[-1] != 1 else "vectors" if whole else "adjacent",
        tokens_first,
        *(strides(each)[:-1] for each in inputs[5::2]),
    )
