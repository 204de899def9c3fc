"""The small layer on which a job's kernels prove themselves.

A probe runs once on a card or a Triton that has not passed the GPU tests, and its result is held against
float64. A job is a plan of kernels together with the problem that it runs on. `shares` are the input's terms
in the gates' sums. A resident plan's kernel holds a whole weight.

`U` is float32's unit roundoff. A `Judge` takes the exact values, the magnitudes that its bound multiplies, a
further slack, a mask of what can be compared, and the function that picks those elements. A `Probe` takes the
launches, their tensors and floats, the judges, and the bound.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from dotwise.numerics.bounds import U, relative_bound
from dotwise.numerics.judge import Judge
from dotwise.ops.probing import draw_values
from dotwise.ops.recurrent.arguments import Weights
from dotwise.ops.recurrent.launches import Job, input_names
from dotwise.ops.recurrent.reference import run_direction
from dotwise.runtime.selfcheck import Probe
from dotwise.split.operand import VECTOR_FLOATS

STEPS = 2
CELL_ERROR = 16 * U
"""What the roundings of a cell's own functions may add to a step's error."""


def make_probe(job: Job) -> Probe:
    """Build two steps with two tiles each way. No product or cell of theirs can magnify an error."""
    plan, generator = job.plan, torch.Generator().manual_seed(0)
    units = max(plan.n, plan.k) + VECTOR_FLOATS + job.problem.vector
    units = plan.n - 1 if plan.is_resident else units
    batch, outputs, width = plan.m + 1, units - VECTOR_FLOATS * plan.projected, plan.gates * units
    sizes: dict = {"steps": STEPS, "batch": batch, "rows": STEPS * batch, "units": units, "directions": 1}
    problem = job.problem._replace(**sizes, projection=outputs * plan.projected)

    def values(*shape: int, most: float = 1) -> Tensor:
        return (draw_values(shape, generator).clamp(-2, 2) * (most / 2)).double()

    most = 1 / (width if plan.backward else units)
    weight, projection = values(width, outputs, most=most), values(outputs, units, most=1 / units)
    weights = Weights(
        weight, weight, input_bias=None, hidden_bias=None, projection=projection if plan.projected else None
    )
    states = [values(batch, outputs), values(batch, units)][: 1 + (plan.gates == 4)]
    with torch.inference_mode(False), torch.enable_grad():
        shares, grad = values(STEPS, batch, width, most=0.25).requires_grad_(), values(STEPS * batch, outputs)
        steps = list(run_direction(problem.cell, shares.unbind(), states, weights, functional.linear))
        exact = torch.cat([each.hidden for each in steps])
        exact = torch.autograd.grad(exact, shares, grad)[0].flatten(0, 1) if plan.backward else exact.detach()

    zeros = partial(torch.zeros, device="cpu")
    named = {name: zeros(shape) for name, shape in plan.sums(problem).items()}
    named |= {"weight": weight, "projection": projection, "projected": zeros(STEPS * batch, units)}
    if plan.backward:
        gates, kept, previous, *_ = zip(*steps, strict=True)
        named |= {"gates": torch.cat([torch.cat(each, 1) for each in gates]), "hidden": grad}
        named |= {"kept": torch.cat(kept), "previous": torch.cat(previous), "cell_state": zeros(batch, units)}
        named["hidden_grads"] = zeros(STEPS * batch, width)
    else:
        named |= {"gates": shares, "hidden_state": states[0], "cell_state": states[-1]}
    counters = zeros(plan.count_counters(problem), dtype=torch.int32)
    inputs = {name: x.detach().float().contiguous() for name, x in named.items()}
    inputs |= {"counters": counters, "starts": counters}

    ones = torch.ones_like(exact)
    judge = Judge(exact, ones, 0 * ones, exact.isfinite(), pick=lambda x: x)
    products = sum(relative_bound(plan.scheme, k) + CELL_ERROR for _, k in problem.products(plan.backward))
    given = tuple(inputs.get(name, inputs["gates"]) for name in input_names(plan.backward))
    return Probe(
        Job(problem, plan, (0, 0, 0)).launches(), given, numbers=(), judges=(judge,), bound=STEPS * products
    )
