"""The small convolution on which a job's kernels prove themselves. No size is compiled into them."""

from dataclasses import replace

import torch
from torch import Tensor

from dotwise.numerics.bounds import relative_bound
from dotwise.ops.conv.judge import Sample, judge_pass
from dotwise.ops.conv.launches import Job
from dotwise.ops.conv.problem import Pass, Problem, Window
from dotwise.ops.conv.rules import padded_k
from dotwise.ops.probing import draw
from dotwise.runtime.selfcheck import Probe
from dotwise.runtime.shapes import Strided

WINDOW = Window((2, 1), (1, 1), (1, 1), 1)
WIDE, NARROW, TAPS = (13, 14), (7, 14), (3, 3)
IMAGES = 3


def make_probe(job: Job) -> Probe:
    """Build a convolution of two tiles or more each way, with ragged edges."""
    kind, tile, generator = job.problem.kind, job.plan.tile, torch.Generator().manual_seed(0)
    summed, made = tile.width + 8, tile.n + 8

    def images(count: int, channels: int, sizes: tuple[int, ...]) -> Tensor:
        return draw((count, *sizes, channels), generator).movedim(-1, 1)

    a = images(IMAGES, summed, NARROW if kind is Pass.DGRAD else WIDE)
    out = images(IMAGES, made, WIDE if kind is Pass.DGRAD else NARROW)
    b, bias = images(made, summed, TAPS), None
    # For the guard, a huge value that meets only zeros.
    if kind is Pass.WGRAD:
        b, out = out, b if job.variant.channels_last else b.contiguous()
        a[0, 5, 0, 0], b[0] = 2.0**50, 0
        tensors = a, b, out
    else:
        a[1, 0, 5, 5], b[:, 0], bias = 2.0**50, 0, draw((1, made), generator)[0]
        b = b.transpose(0, 1) if kind is Pass.DGRAD else b
        tensors = (out, a, b) if kind is Pass.DGRAD else (a, out, b)
    problem = Problem(kind, WINDOW, *(Strided(tuple(x.shape), x.stride()) for x in tensors))
    plan = replace(job.plan, slices=1 + job.plan.is_wgrad)
    small = Job(problem, plan, None if bias is None else 1, job.variant)
    judge = judge_pass(problem, a, b, bias, Sample())
    judge = replace(judge, pick=lambda flat, pick=judge.pick: pick(flat.as_strided(out.shape, out.stride())))  # type: ignore[misc]
    inputs = tuple(x.as_strided((x.numel(),), (1,)) for x in (a, b, a if bias is None else bias))
    return Probe(small.launches(), inputs, (), (judge,), relative_bound(plan.scheme, padded_k(problem, plan)))
