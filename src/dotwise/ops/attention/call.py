"""A pass of attention, behind the `Call` interface that all operators share.

`x` holds a call's query, key, value, mask and options. A judge holds a result's exact values in float64, and
the magnitudes that its error bound multiplies.

The `imitation` is the GPU that Triton's interpreter stands in for. A `Request` holds all that a route depends
on. `problem.batch[-1]` query heads share each key head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu, devices
from dotwise.numerics.attention import Bound, attention_bound
from dotwise.numerics.judge import Judge
from dotwise.ops.attention import cost, pipeline, unfused
from dotwise.ops.attention.arguments import Arguments, why_uncovered
from dotwise.ops.attention.dropout import with_seed
from dotwise.ops.attention.judge import join_judges, judge_pass
from dotwise.ops.attention.operands import Operands, Saved
from dotwise.ops.attention.problem import Problem
from dotwise.ops.attention.route import Request, Route, find_route
from dotwise.ops.attention.rules import Baseline
from dotwise.ops.base import Call, ErrorBaseline
from dotwise.runtime.compat import derivatives
from dotwise.runtime.machine import imitation_for
from dotwise.runtime.settings import setting_in_force
from dotwise.runtime.shapes import format_sizes

QUICK_SCORES, JUDGED_SCORES = 2**20, 2**25
"""About how many scores a quick judge and a full one compute in float64."""


@dataclass(slots=True)
class Attention(Call[Route]):
    """The forward pass, or with `saved` the backward pass. Its result is a tuple."""

    x: Operands
    saved: Saved | None = None
    tokens_first: bool = False
    """Whether the output has each token's heads side by side in memory."""
    against: Baseline | None = None
    """The way in which PyTorch would run the pass, or None if it must be ours."""
    training: bool = False
    """Whether a backward pass will follow this forward pass."""
    precision: str | None = None

    bound_relative_to = "the magnitudes of its terms"
    """What an element's bound is relative to, in the words of the report."""
    may_lack_keys = False
    """Whether a program may call the backward pass with only some of the keys, as ring attention does."""

    def __str__(self) -> str:
        return f"{'the gradients of ' * bool(self.saved)}attention of {self.label}, on {self.x.query.device}"

    @property
    def makes_inner_calls(self) -> bool:  # type: ignore[override]
        return self.against == "unfused"

    @property
    def problem(self) -> Problem:
        return self.x.problem(self.saved is not None and self.saved.bias_grad)

    @property
    def label(self) -> str:
        return label_of(self.x.query, self.x.key)

    @property
    def flops(self) -> float:
        return self.problem.flops(self.saved is not None)

    def why_declined(self) -> str | None:
        empty = not (self.x.query.numel() and self.x.value.numel())
        return why_uncovered(self.arguments()) or ("there is nothing to multiply" if empty else None)

    def request(self, precision: str | None, device: torch.device) -> Request:
        """Return all that this pass's route depends on, as the key of the cache of routes."""
        setting, imitation = setting_in_force(device.type, precision), imitation_for(device.type, precision)
        # A checkpoint's first run has no gradients, and must drop the same weights as its second.
        passes = self.saved is not None, self.training or self.x.dropout > 0
        return Request(self.problem, device, precision, setting, imitation, *passes, self.against)

    def route(self, precision: str | None) -> Route:
        return find_route(self.request(precision, self.x.query.device))

    def run(self, route: Route) -> tuple[Tensor, ...]:
        return pipeline.run(route, self._seeded(), self.saved, self.tokens_first)

    def _seeded(self) -> Operands:
        """Return the operands with a seed for dropout, which is drawn once, and only for a call that is
        ours."""
        self.x = with_seed(self.x)
        return self.x

    def arguments(self) -> Arguments:
        query, key, value, mask, _, dropout, causal, scale = self.x
        return Arguments(query, key, value, mask, dropout, causal, scale, query.shape[-3] != key.shape[-3])

    def run_pytorch(self) -> tuple[Tensor, ...]:
        """Run the pass by PyTorch's kernel, or with dropout by unfused float32 that drops the same
        weights."""
        if not self.x.dropout:
            return self.baseline()()
        x, saved, multiply = self._seeded(), self.saved, pipeline.by_products("highest")
        with torch.no_grad():
            if saved:
                return unfused.backward(x, saved.grad, bias_grad=False, multiply=multiply)
            return unfused.forward(x, multiply)

    def baseline(self) -> Callable[[], tuple[Tensor, ...]]:
        """Return a function that runs PyTorch's pass without dropout, which would change the program's random
        numbers."""
        given, saved = self.arguments()._replace(dropout_p=0.0), self.saved
        leaves: Any = [each.detach() for each in given.tensors]
        if saved is None:
            return lambda: (Arguments(*leaves, *given[len(leaves) :]).by_torch(),)
        with derivatives.with_autograd():
            wanted = [each.requires_grad_() for each in leaves[: 3 + saved.bias_grad]]
            out = Arguments(*leaves, *given[len(leaves) :]).by_torch()

        def backward() -> tuple[Tensor, ...]:
            # On autograd's own thread for the GPU, the drop-in would not know to leave this pass alone.
            with derivatives.with_autograd(), torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(out, wanted, saved.grad, retain_graph=True)

        return backward

    def judge(self, quick: bool) -> Judge:
        grad, scores = self.saved.grad if self.saved else None, QUICK_SCORES if quick else JUDGED_SCORES
        given = self.saved[:2] if self.saved and self.may_lack_keys else None
        return join_judges(judge_pass(self._seeded(), grad, bias_grad=False, scores=scores, saved=given))

    def bound(self, route: Route) -> Bound:
        problem = self.problem
        tokens = max(problem.keys, problem.queries * problem.batch[-1] * (self.saved is not None))
        channels, unit = max(problem.key_size, problem.value_size), devices.matrix_unit(self.x.query.device)
        return attention_bound(route.scheme or route.precision.promised_scheme, channels, tokens, unit)

    def error_baseline(self, route: Route) -> ErrorBaseline:
        """Compare with PyTorch's error, or with a model of float32's where PyTorch would use TF32."""
        return "pytorch" if self.against == "fused" or route.request.setting == "ieee" else "model"

    def route_on(self, precision: str | None, gpu: Gpu) -> Route | None:
        if self.x.query.dtype.itemsize == 2:
            return None
        return find_route(self.request(precision, torch.device("cuda"))._replace(card=gpu))

    def unrouted_time(self, gpu: Gpu) -> float:
        return cost.narrow_time(self.problem, self.saved is not None, gpu)

    def least_seconds(self, route: Route) -> float | None:
        gpu = route.machine.gpu
        if gpu is None or gpu.target.rates is None or route.scheme is None:
            return None
        return cost.least_seconds(self.problem, route.scheme, self.saved is not None, gpu)


def label_of(query: Tensor, key: Tensor) -> str:
    return f"{format_sizes(query.shape)} by {key.shape[-2]} keys"
