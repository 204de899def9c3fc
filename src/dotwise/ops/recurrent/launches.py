"""Turn the plan of one layer's recurrence into launches: the split of its weights, and all of its steps.

A chain is one block of sequences in one direction. Its steps follow each other, and chains do not wait for
each other. `starts` has the first row of each step of a packed sequence.

A resident plan keeps the whole weight in registers. Any other works by tiles, which leave their partial sums
in the buffers named "sums", and wait for the step before by `counters`. A launch's `Constant` is compiled in,
and the compiled kernels with the sizes of one shape make a pipeline.

An `Argument` takes a type, a value, and a number that is known to divide it. An `Operand` takes its rows, its
strides along the rows, K and the batch, and whether it is aligned.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import ceil
from typing import ClassVar

import torch

from dotwise.ops.recurrent.kernels.addressing import Buffers, Product, Sizes
from dotwise.ops.recurrent.kernels.resident import dotwise_recurrent_resident
from dotwise.ops.recurrent.kernels.steps import dotwise_recurrent
from dotwise.ops.recurrent.plan import SM_REGISTERS, STAGES, WEIGHT_BUFFERS, Plan
from dotwise.ops.recurrent.problem import Problem
from dotwise.runtime.launch import Argument, Constant, Launch, float_buffer, int_arguments, pointer_to
from dotwise.runtime.pipeline import Launches
from dotwise.split.launches import split_launch
from dotwise.split.layout import PIECES_BUFFER, STATISTICS_BUFFER, Layout, Source
from dotwise.split.operand import VECTOR_FLOATS, Operand
from dotwise.split.plan import Block

STARTS, COUNTERS = ("starts", pointer_to(torch.int32)), ("counters", pointer_to(torch.int32))
RESULTS = {False: "hidden", True: "input_grads"}
"""The buffer that a pass gives as its result, forward and backward. The others are changed in place."""
SPLIT_BLOCKS = {False: Block(rows=16, depth=128), True: Block(rows=32, depth=128)}
"""How the split pass reads a weight, forward and backward. It runs only once for all steps."""


def input_names(backward: bool) -> tuple[str, ...]:
    """Return the names of a pass's input buffers, in the order in which its pipeline takes them."""
    names = (
        *Buffers._fields,
        *WEIGHT_BUFFERS,
        *(f"{each} sums" for each in WEIGHT_BUFFERS),
        "starts",
        "counters",
    )
    return tuple(each for each in names if each != RESULTS[backward])


@dataclass(frozen=True)
class Job:
    """A plan for one layer of a problem. Its pipeline takes dense, aligned tensors for `input_names`."""

    problem: Problem
    plan: Plan
    switches: tuple[int, int, int]
    """Whether the sequences are packed, the layer has biases, and the pass saves for a backward pass."""

    varying: ClassVar = ("problem", "switches")
    """The fields that may differ between jobs which share their compiled kernels."""

    def launches(self) -> Launches:
        problem, plan, scratch = self.problem, self.plan, dict[str, tuple[int, torch.dtype]]()
        steps = [self._resident()] if plan.is_resident else self._by_tiles(scratch)
        width = problem.gates * problem.units if plan.backward else problem.outputs
        result: dict = {RESULTS[plan.backward]: ((problem.rows, problem.directions * width), torch.float32)}
        return Launches(
            tuple(steps), inputs=input_names(plan.backward), numbers=(), outputs=result, scratch=scratch
        )

    def _resident(self) -> Launch:
        """Return the launch of the kernel that holds the whole weight in registers."""
        plan, strides = self.plan, int_arguments(self.problem.units, 1)[:: -1 if self.plan.backward else 1]
        buffers = (*self._buffers(), float_buffer("weight"), float_buffer("weight sums"), STARTS)
        fixed, programs = (self._sizes(1), strides, Constant(plan)), plan.count_chains(self.problem)
        launch = Launch(
            plan.name, dotwise_recurrent_resident, programs, buffers, fixed, warps=plan.warps, stages=1
        )
        # Left to itself, ptxas takes very few registers once it must spill at all.
        return replace(launch, registers=min(SM_REGISTERS // (32 * plan.warps), 255), group=Buffers)

    def _by_tiles(self, scratch: dict[str, tuple[int, torch.dtype]]) -> list[Launch]:
        """Return the split of each weight, and the launch of all steps. Their buffers join `scratch`."""
        problem, plan = self.problem, self.plan
        divisor = problem.vector
        splits, operands, products = [], [], []
        for name, (n, k) in zip(WEIGHT_BUFFERS, problem.products(plan.backward), strict=False):
            source = Source(
                name, Operand(n, *((1, n) if plan.backward else (k, 1)), (n * k,), divisor == VECTOR_FLOATS)
            )
            layout = Layout(plan.scheme, (problem.directions,), k, plan.slice_k(k), (source,))
            sizes = Argument("i32", n, divisor), Argument("i32", k, divisor)
            slicing = (
                Argument("i32", layout.slice_k, VECTOR_FLOATS),
                Argument("i32", ceil(k / layout.slice_k)),
            )
            products.append(Product(*sizes, *slicing, layout.space()))
            pieces = [float_buffer(name)] * 2
            if plan.scheme.pieces:
                own = {each: f"{name} {each}" for each in layout.scratch()}
                scratch |= {own[each]: size for each, size in layout.scratch().items()}
                launch = split_launch(layout, [(source, SPLIT_BLOCKS[plan.backward])])
                splits.append(replace(launch, buffers=tuple((own.get(x, x), y) for x, y in launch.buffers)))
                pieces = [
                    (own[PIECES_BUFFER], pointer_to(layout.piece_type)),
                    (own[STATISTICS_BUFFER[0]], STATISTICS_BUFFER[1]),
                ]
            operands.append((float_buffer(name), *pieces, float_buffer(f"{name} sums")))

        buffers = (*self._buffers(), *operands[0], *operands[-1], STARTS, COUNTERS)
        ends = list(accumulate(plan.count_tiles(problem)[:: -1 if plan.backward else 1]))
        chains = plan.count_chains(problem)
        fixed = (
            tuple(products),
            self._sizes(divisor),
            int_arguments(*ends),
            Argument("i32", chains),
            Constant(plan),
        )
        launch = Launch(plan.name, dotwise_recurrent, ends[-1] * chains, buffers, fixed, plan.warps, STAGES)
        return [*splits, replace(launch, programs_per_sm=plan.programs, group=Buffers)]

    def _buffers(self) -> list[tuple[str, Argument]]:
        # Only a GRU's hidden share of the gates has a gradient of its own.
        same = {"hidden_grads": "input_grads"} if self.problem.gates != 3 else {}
        return [float_buffer(same.get(each, each)) for each in Buffers._fields]

    def _sizes(self, divisor: int) -> Sizes:
        problem = self.problem
        widths = (Argument("i32", each, divisor) for each in (problem.units, problem.outputs))
        return Sizes(
            *int_arguments(problem.steps, problem.batch, problem.directions),
            *widths,
            *int_arguments(*self.switches),
        )
