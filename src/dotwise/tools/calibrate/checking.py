"""Hold every operator's kernels against float64 on one device."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import torch

from dotwise.ops.base import Trial
from dotwise.ops.registry import OPERATORS
from dotwise.runtime.fallback import KernelError


class Verdict(NamedTuple):
    kernels: frozenset[str]
    fault: str | None


def find_trials(device: torch.device) -> list[Trial]:
    return [trial for operator in OPERATORS for trial in operator.trials(device)]


def check(trials: list[Trial]) -> Iterator[Verdict]:
    for trial in trials:
        try:
            call, route = trial()
            errors = call.judge(quick=False).errors(call.run(route), call.bound(route) or 0.0)
        except KernelError as error:
            yield Verdict(error.failure.kernels, str(error))
            continue
        share = errors.share if errors else inf
        fault = None if share <= 1 else f"{call} has {share:.3g} times the allowed error, with {route.plan}"
        yield Verdict(route.plan.kernels, fault)
