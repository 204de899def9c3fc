"""Turn the plan of one layer's recurrence into launches: the split of its weights, and all of its steps."""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import ceil
from typing import ClassVar

import torch

from dotwise.ops.recurrent.kernels.addressing import Buffers, Product, Sizes
from dotwise.ops.recurrent.kernels.steps import dotwise_recurrent
from dotwise.ops.recurrent.plan import WEIGHTS, Plan
from dotwise.ops.recurrent.problem import Problem
from dotwise.runtime.launch import Argument, Constant, Launch, pointer_to
from dotwise.runtime.pipeline import Launches
from dotwise.split.launches import split_launch
from dotwise.split.layout import PIECES, STATISTICS, Layout, Source, divisor_of
from dotwise.split.operand import VECTOR, Operand
from dotwise.split.plan import Block

RESULTS = {False: "hidden", True: "input_grads"}
"""The buffer that a pass gives as its result, forward and backward. The others are changed in place."""
SPLIT_BLOCKS = {False: Block(16, 128), True: Block(32, 128)}
"""How the split pass reads a weight, forward and backward. It runs only once for all steps."""


def input_names(backward: bool) -> tuple[str, ...]:
    names = (*Buffers._fields, *WEIGHTS, *(f"{each} sums" for each in WEIGHTS), "starts", "counters")
    return tuple(each for each in names if each != RESULTS[backward])


@dataclass(frozen=True)
class Job:
    """A plan for one layer of a problem. Its pipeline takes dense, aligned tensors for `input_names`."""

    problem: Problem
    plan: Plan
    switches: tuple[int, int, int]
    """The last three fields of `Sizes`."""

    varying: ClassVar = ("problem", "switches")

    def launches(self) -> Launches:
        problem, plan = self.problem, self.plan
        divisor = min(divisor_of(problem.units), divisor_of(problem.outputs))
        steps, operands, products, scratch = [], [], [], dict[str, tuple[int, torch.dtype]]()
        for name, (n, k) in zip(WEIGHTS, problem.products(plan.backward), strict=False):
            source = Source(name, Operand(n, *((1, n) if plan.backward else (k, 1)), (n * k,), divisor > 1))
            layout = Layout(plan.scheme, (problem.directions,), k, plan.slice_k(k), (source,))
            sizes = Argument("i32", n, divisor), Argument("i32", k, divisor)
            slicing = Argument("i32", layout.slice_k, VECTOR), Argument("i32", ceil(k / layout.slice_k))
            products.append(Product(*sizes, *slicing, layout.space()))
            split = [_floats(name)] * 2
            if plan.scheme.pieces:
                own = {each: f"{name} {each}" for each in layout.scratch()}
                scratch |= {own[each]: size for each, size in layout.scratch().items()}
                launch = split_launch(layout, [(source, SPLIT_BLOCKS[plan.backward])])
                steps.append(replace(launch, buffers=tuple((own.get(x, x), y) for x, y in launch.buffers)))
                split = [(own[PIECES], pointer_to(layout.piece_type)), (own[STATISTICS[0]], STATISTICS[1])]
            operands.append((_floats(name), *split, _floats(f"{name} sums")))

        integers = (("starts", pointer_to(torch.int32)), ("counters", pointer_to(torch.int32)))
        # Only a GRU's hidden share of the gates has a gradient of its own.
        same = {"hidden_grads": "input_grads"} if problem.gates != 3 else {}
        buffers = (
            *(_floats(same.get(x, x)) for x in Buffers._fields),
            *operands[0],
            *operands[-1],
            *integers,
        )
        widths = (Argument("i32", each, divisor) for each in (problem.units, problem.outputs))
        counts = _integers(problem.steps, problem.batch, problem.directions)
        ends = list(accumulate(plan.count_tiles(problem)[:: -1 if plan.backward else 1]))
        chains = plan.count_chains(problem)
        fixed = tuple(products), Sizes(*counts, *widths, *_integers(*self.switches)), _integers(*ends)
        steps.append(
            Launch(
                plan.name,
                dotwise_recurrent,
                ends[-1] * chains,
                buffers,
                (*fixed, Argument("i32", chains), Constant(plan)),
                plan.warps,
                plan.stages,
                plan.resident,
                group=Buffers,
            )
        )
        width = problem.gates * problem.units if plan.backward else problem.outputs
        result: dict = {RESULTS[plan.backward]: ((problem.rows, problem.directions * width), torch.float32)}
        return Launches(tuple(steps), input_names(plan.backward), (), result, scratch)


def _floats(name: str) -> tuple[str, Argument]:
    return name, pointer_to(torch.float32)


def _integers(*values: int) -> tuple[Argument, ...]:
    return tuple(Argument("i32", each) for each in values)
