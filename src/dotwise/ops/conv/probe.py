"""The small convolution on which a job's kernels prove themselves. No size is compiled into them.

A job is a plan of kernels together with the problem that it runs on. Its probe runs once on a card or a
Triton that has not passed the GPU tests. A judge holds the result against float64: a `Sample` says how much
of it, and `pick` takes those elements from the whole.

The probe keeps what is compiled in. A job's `variant` holds such facts about its tensors, each of which is a
`Strided`: a shape, strides and alignment. A `Window` holds the layer's stride, padding, dilation and groups.
A direct kernel splits nothing and adds in float32 or float64, and its plan's `form` is its compiled tile.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dotwise.numerics.bounds import relative_bound
from dotwise.numerics.schemes import IEEE
from dotwise.ops.conv.direct.launches import DirectJob
from dotwise.ops.conv.judge import Sample, judge_pass
from dotwise.ops.conv.launches import Job
from dotwise.ops.conv.problem import Pass, Problem, Window
from dotwise.ops.conv.rules import padded_k
from dotwise.ops.probing import draw_values
from dotwise.runtime.selfcheck import Probe
from dotwise.runtime.shapes import Strided

# The probe has a stride of 2 along one axis, so that its pixels fall into more than one phase.
WINDOW = Window(stride=(2, 1), padding=(1, 1), dilation=(1, 1), groups=1)
WIDE, NARROW, TAPS = (13, 14), (7, 14), (3, 3)
"""The sizes of the input, the output and the filter."""
IMAGES = 3


def make_probe(job: Job | DirectJob) -> Probe:
    """Build a convolution of two tiles or more each way, with ragged edges."""
    return _split_probe(job) if isinstance(job, Job) else _direct_probe(job)


def _split_probe(job: Job) -> Probe:
    """Build a small layer that reaches the job's kernels and trips their guard."""
    kind, tile, generator = job.problem.kind, job.plan.tile, torch.Generator().manual_seed(0)
    summed, made = tile.width + 8, tile.n + 8

    def images(count: int, channels: int, sizes: tuple[int, ...]) -> Tensor:
        return draw_values((count, *sizes, channels), generator).movedim(-1, 1)

    a = images(IMAGES, summed, NARROW if kind is Pass.DGRAD else WIDE)
    out = images(IMAGES, made, WIDE if kind is Pass.DGRAD else NARROW)
    b, bias = images(made, summed, TAPS), None
    # For the guard, a huge value that meets only zeros.
    if kind is Pass.WGRAD:
        b, out = out, b if job.variant.channels_last else b.contiguous()
        a[0, 5, 0, 0], b[0] = 2.0**50, 0
        tensors = a, b, out
    else:
        a[1, 0, 5, 5], b[:, 0], bias = 2.0**50, 0, draw_values((1, made), generator)[0]
        b = b.transpose(0, 1) if kind is Pass.DGRAD else b
        tensors = (out, a, b) if kind is Pass.DGRAD else (a, out, b)
    problem = Problem(kind, WINDOW, *(Strided(tuple(x.shape), x.stride()) for x in tensors))
    plan = replace(job.plan, slices=1 + job.plan.is_wgrad)
    small = Job(problem, plan, None if bias is None else 1, job.variant)
    return _probe(small, a, b, bias, relative_bound(plan.scheme, padded_k(problem, plan)))


def _direct_probe(job: DirectJob) -> Probe:
    """Build a small layer that compiles to the job's direct kernels."""
    (kind, window, *_), form, variant = job.problem, job.plan.form, job.variant
    rank, generator = len(window.stride), torch.Generator().manual_seed(0)
    groups, channels, filters = (
        (2, form.columns, 2 * (form.filters + 4)) if form.filters else (form.columns + 4, 1, 0)
    )
    taps, dilation = (*[2] * (rank - 1), 2 * form.strip - form.ragged), 2 - variant.adjacent_taps
    window = Window(form.spreads, (1,) * rank, (dilation,) * rank, groups)
    outputs = (*[3] * (rank - 1), form.rows // rank**2 + 1)
    inputs = [
        (x - 1) * step + (n - 1) * dilation - 1
        for x, step, n in zip(outputs, form.spreads, taps, strict=True)
    ]

    def images(count: int, sizes: Sequence[int], vectors: bool) -> Tensor:
        values = draw_values((IMAGES, *sizes, count), generator).movedim(-1, 1)
        return values if vectors else values.contiguous()

    vectors = variant[1::-1] if kind is Pass.DGRAD else variant[:2]
    input = images(groups * channels, inputs, vectors[0])
    output = images(filters or groups, outputs, vectors[1])
    weight = draw_values((output.shape[1], channels, *taps), generator)
    problem = Problem(kind, window, *(Strided(tuple(x.shape), x.stride()) for x in (input, output, weight)))
    a, b = output if kind is Pass.DGRAD else input, output if kind is Pass.WGRAD else weight
    bias = None if kind is Pass.WGRAD else draw_values((1, groups), generator)[0]
    small = DirectJob(problem, replace(job.plan, slices=min(job.plan.slices, 2)), None if bias is None else 1)
    return _probe(small, a, b, bias, relative_bound(IEEE, problem.k))


def _probe(job: Job | DirectJob, a: Tensor, b: Tensor, bias: Tensor | None, bound: float) -> Probe:
    """Return the probe of a small job on these operands, with its float64 judge."""
    judge, (shape, strides, _) = judge_pass(job.problem, a, b, bias, Sample()), job.problem.tensors[2]
    judge = replace(judge, pick=lambda flat, pick=judge.pick: pick(flat.as_strided(shape, strides)))  # type: ignore[misc]
    inputs = tuple(x.as_strided((x.numel(),), (1,)) for x in (a, b, a if bias is None else bias))
    return Probe(job.launches(), inputs, numbers=(), judges=(judge,), bound=bound)
