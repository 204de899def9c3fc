"""The small problem on which a job's kernels prove themselves. It keeps all that is compiled in.

A probe runs once on a card or a Triton that has not passed the GPU tests, and its result is held against
float64 by a judge for each result. A job is a plan of kernels together with the problem that it runs on. A
value is faint if it is so small beside the largest that its pieces lose bits.

A `Judge` takes the exact values, the magnitudes that its bound multiplies, a further slack, a mask of what
can be compared, and `pick`, which takes the judged elements from a whole result. A `Probe` takes the
launches, their tensors and floats, the judges, and the bound.
"""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from dotwise.numerics.attention import attention_bound
from dotwise.numerics.judge import Judge
from dotwise.ops.attention import unfused
from dotwise.ops.attention.judge import judge_pass
from dotwise.ops.attention.launches import Job
from dotwise.ops.attention.layout import describe_layout
from dotwise.ops.attention.operands import Operands
from dotwise.runtime.selfcheck import Probe


def make_probe(job: Job) -> Probe:
    """Build a problem with two tiles of queries, and keys that go round every stage.

    The guard must recompute its second key head.
    """
    problem, generator = job.problem, torch.Generator().manual_seed(0)
    queries = max(step.tile.rows for step in job.plan.steps) + 37
    keys = max(step.tile.block * step.tile.stages for step in job.plan.steps) + 80

    def draw(*shape: int) -> Tensor:
        """Draw positive values with positive second pieces, so that a lost product adds up."""
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values.abs() * 16).ceil() / 32 * (1 + 2.0**-12)

    query, grad = draw(1, 4, queries, problem.key_size), draw(1, 4, queries, problem.value_size)
    key, value = draw(1, 2, keys, problem.key_size), draw(1, 2, keys, problem.value_size)
    # A huge value that gets no weight leaves all the others faint.
    key[0, 1, -1], value[0, 1, -1] = -(2.0**20), 2.0**60
    mask = None
    if problem.mask:
        mask = draw(1, 4, queries, keys) if problem.mask == "bias" else draw(1, 4, queries, keys) < 0.8
    seed = torch.tensor(12345, device="cpu")
    x = Operands(query, key, value, mask, seed, 0.25 * bool(problem.dropout), problem.causal)

    inputs = [query, key, value, query if mask is None else mask, seed]
    wide = x._replace(query=query.double(), key=key.double(), value=value.double())
    # These are attention's steps one by one, with PyTorch's own products.
    out, lse = unfused.forward(wide, unfused.plain)
    if job.backward:
        inputs += out.float(), lse.float(), grad
    small = x.problem(problem.bias_grad)
    layout = describe_layout(small, inputs, job.backward)._replace(mask_reading=job.layout.mask_reading)
    launches = Job(small, layout, job.plan, job.lengths).launches()
    judges = judge_pass(x, grad if job.backward else None, problem.bias_grad)
    if job.backward:
        judges = [
            *map(_tokens_first, judges[:3]),
            *(_viewed(each, (1, 4, queries, keys)) for each in judges[3:]),
        ]
    else:
        judges = [_viewed(judges[0], grad.shape), _of_lse(lse[0])]
    bound = attention_bound(
        job.plan.scheme, max(problem.key_size, problem.value_size), max(2 * queries, keys)
    )
    # The floats are the factors on the scores and on the weights that dropout keeps.
    return Probe(launches, tuple(each.flatten() for each in inputs), (x.factor, x.gain), tuple(judges), bound)


def _viewed(judge: Judge, shape: tuple[int, ...]) -> Judge:
    """Return the judge for a result that has yet to be viewed in this shape."""
    return replace(judge, pick=lambda x: judge.pick(x.view(shape)))


def _tokens_first(judge: Judge) -> Judge:
    """Return the judge for a gradient that has each token's heads side by side."""
    return replace(judge, pick=lambda x: judge.pick(x.flatten(0, 1).flatten(2, 3).transpose(1, 2)))


def _of_lse(exact: Tensor) -> Judge:
    """Judge the log-sum-exp, whose sum may be off by a factor of two: it only keeps exponentials in range."""
    # Only the slack counts, and 0.69 is the logarithm of two. The bound's three parts all multiply zeros.
    zeros = torch.zeros_like(exact)
    return Judge(exact, zeros, zeros + 0.69, exact < inf, pick=lambda x: x, parts=(zeros,) * 3)
