"""The launch of all steps of one layer, with the buffers that it takes.

A pipeline is a plan's compiled kernels with the sizes of one shape. `starts` has the first row of each step
of a packed sequence, and by `counters` a step's programs wait for the step before. A probe is a small problem
on which kernels prove themselves.

A `Job` is a plan with its problem. A pipeline is called with its input tensors, its floats, and any outputs
to write into.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from dotwise.ops.base import Route
from dotwise.ops.recurrent.arguments import Arguments, Weights
from dotwise.ops.recurrent.plan import Plan
from dotwise.ops.recurrent.problem import Problem


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Do as `torch.cat`, with no copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


class Recurrence:
    """One pass of one call. It is called for each layer, with buffers named as in the kernel's `Buffers`."""

    def __init__(self, route: Route, given: Arguments, is_saving: bool) -> None:
        # Triton is imported only when a kernel is first needed.
        from dotwise.ops.recurrent.launches import Job
        from dotwise.ops.recurrent.probe import make_probe
        from dotwise.runtime.variants import find_pipeline

        self.problem: Problem = route.request.problem
        self.precision: str = route.precision.name
        self._plan: Plan = route.plan
        self._like, self._starts, sizes = given.input, None, given.batch_sizes
        switches = int(sizes is not None), int(given.has_biases), int(is_saving)
        if switches not in route.pipelines:
            job = Job(self.problem._replace(inputs=0, layers=1), self._plan, switches)
            route.pipelines[switches] = find_pipeline(job, given.input.get_device(), make_probe)
        self._pipeline: Any = route.pipelines[switches]
        if sizes is not None:
            starts = torch.tensor([*accumulate(sizes.tolist(), initial=0)], dtype=torch.int32, device="cpu")
            self._starts = starts.to(given.input.device, non_blocking=True)

    def new_rows(self, width: int) -> Tensor:
        """Return an empty buffer with the given number of values for each direction, sequence and step."""
        return self._like.new_empty(self.problem.rows, self.problem.directions * width)

    def sums(self, zeroed: bool) -> dict[str, Tensor]:
        """Return the buffers of the products' partial sums."""
        make = self._like.new_zeros if zeroed else self._like.new_empty
        return {name: make(shape) for name, shape in self._plan.sums(self.problem).items()}

    def __call__(self, layer: Sequence[Weights], named: dict[str, Tensor]) -> Tensor:
        """Run the steps. The kernel gets any tensor for a buffer that is not named, or is empty."""
        _, weight, _, bias, projection = zip(*layer, strict=True)
        for name, parts in (("weight", weight), ("bias", bias), ("projection", projection)):
            if parts[0] is not None:
                named = named | {name: concatenate(parts)}
        # The programs of the kernel that holds the weight wait for no other, and read no counter.
        make = self._like.new_empty if self._plan.is_resident else self._like.new_zeros
        counters = make(self._plan.count_counters(self.problem), dtype=torch.int32)
        named["counters"], named["starts"] = counters, counters if self._starts is None else self._starts
        names, unused = self._pipeline.variant.launches.inputs, named["gates"]
        inputs = [_dense(named[x]) if x in named and named[x].numel() else unused for x in names]
        return self._pipeline(inputs, ())[0]


def _dense(x: Tensor) -> Tensor:
    """Return the tensor as the kernel reads it. The buffers that it writes never need a copy."""
    is_dense = x.is_contiguous() and not (x.data_ptr() % 16 or x.is_neg())
    return x if is_dense else x.clone(memory_format=torch.contiguous_format)
