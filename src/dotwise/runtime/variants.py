"""Find the compiled variant that serves a job, and work out the job's sizes by that variant's formula.

Describing launches takes a millisecond. So each kind of job is described once, on symbols, and the formula
gives the sizes of any other job that would take the same branches and compile to the same kernels.

A variant is a list of compiled kernels, and a pipeline is a variant with the sizes of one shape.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

from dotwise.runtime import fallback, selfcheck, symbolic
from dotwise.runtime.launch import Launch
from dotwise.runtime.pipeline import Launches, Pipeline, Sizes, Variant


class Job(Protocol):
    """A plan for a problem, in a form that `symbolic.trace` can take as its example."""

    def launches(self) -> Launches: ...


class _Branch(NamedTuple):
    """A node in the tree of variants. A job that meets the formula's conditions takes this one's."""

    formula: symbolic.Formula
    variant: Variant
    others: dict[Any, "_Branch"]
    """For each condition of the formula, the branch that was first made for a job which failed it."""


_roots: dict[Any, _Branch] = {}
fallback.forget_with_routes(_roots.clear)


def find_pipeline(
    job: Job,
    device: int,
    probe: Callable[[Any], selfcheck.Probe],
    later: Callable[[], Iterable[Launch]] = tuple,
) -> Pipeline:
    """Return the job's pipeline, and build its variant if it is the first of its kind.

    `probe` makes the self-check of a job, and `later` gives launches that are worth compiling beside it.
    """
    branches, key = _roots, (type(job), device)
    while branch := branches.get(key):
        if type(found := branch.formula(job)) is tuple:
            return Pipeline(branch.variant, Sizes._make(found))
        branches, key = branch.others, found  # type: ignore[assignment]
    launches = job.launches()
    variant = selfcheck.build(launches, device, partial(probe, job), later)
    formula, sizes = trace(job, device), launches.sizes(device)
    assert formula(job) == sizes, "the formula differs from the launches that it was traced from"
    branches.setdefault(key, _Branch(formula, variant, {}))
    return Pipeline(variant, sizes)


def trace(job: Job, device: int) -> symbolic.Formula:
    """Return the formula that gives the sizes of any job which compiles to this one's kernels."""

    def sizes(job: Job) -> Sizes:
        launches = job.launches()
        # Looking at what a variant is built from limits the formula to jobs that agree in it.
        repr((launches.binaries, launches.has_small_descriptor))
        return launches.sizes(device)

    return symbolic.trace(sizes, job)
