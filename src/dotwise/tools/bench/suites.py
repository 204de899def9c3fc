"""The benchmark's suites, which the operators bring."""

from dotwise.ops.base import Benchmark, Case
from dotwise.ops.registry import OPERATORS


def find_suite(name: str) -> list[tuple[Benchmark, Case]]:
    """Return the cases of the suite with that name, each with its operator's benchmark."""
    owners = {
        suite: each.benchmark for each in OPERATORS if each.benchmark for suite in each.benchmark.suites
    }
    if name not in owners:
        raise ValueError(f"unknown suite {name!r}; use one of {', '.join(owners)}")
    return [(owners[name], case) for case in owners[name].suites[name]()]
