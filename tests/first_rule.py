"""The first rule: under a bare `enable()`, no call is less right than it is in plain PyTorch.

Each operator's `test_first_rule.py` gives its cases to `check`, which tries every mix of PyTorch's flags.
"""

from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

import dotwise
from dotwise.numerics.judge import normwise
from tests.support import DEVICE, NAN, setting

FACTOR = 2
"""The most by which the normwise error may exceed PyTorch's. Two pieces hold one bit less than float32."""

WAYS = ["eager", "compiled", "traced", "graph"]


class Case(NamedTuple):
    function: Callable
    draw: Callable
    """Gives the function's tensors."""
    gradients: bool = True
    spoiled: tuple[int, ...] = ()
    """The tensors that get a NaN in turn, by default each."""
    routed: bool = True
    """Whether dotwise must take the call under some flags. If not, it is one that it may well leave."""


class Flags(NamedTuple):
    matmul: str
    cudnn_tf32: bool
    cudnn: bool
    deterministic: bool


MIXES = [Flags(*each) for each in product(("highest", "high"), (True, False), (True, False), (False, True))]


class Outcome(NamedTuple):
    errors: list[float]
    strides: list[tuple]
    reached: list[torch.Tensor]
    """Where each result is not finite, for each tensor with a NaN."""


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


@contextmanager
def set_to(flags):
    cudnn = torch.backends.cudnn.flags(enabled=flags.cudnn, allow_tf32=flags.cudnn_tf32)
    torch.use_deterministic_algorithms(flags.deterministic, warn_only=True)
    try:
        with setting(flags.matmul), cudnn:
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def results_of(function, tensors, grad):
    leaves = [x.detach().requires_grad_(grad is not None and x.is_floating_point()) for x in tensors]
    out = function(*leaves)
    wanted = [x for x in leaves if x.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, wanted, grad) if wanted else ())]


def prepare(way, function, tensors, grad):
    """Return a function that computes the results from what the tensors hold at that time."""
    if way == "traced":
        function = torch.jit.trace(function, tuple(tensors), check_trace=False)
    run = partial(results_of, function, tensors, grad)
    if way != "graph":
        return run
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        run()
        stream.synchronize()
        # `torch.cuda.graph` would also collect garbage and empty the cache, which takes far longer.
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        try:
            results = run()
        finally:
            graph.capture_end()
    return lambda: graph.replay() or results


def outcomes(case, way, tensors, grad, exact, mixes):
    """Yield each mix's outcome, or the error that it raises."""
    torch.compiler.reset()
    function = torch.compile(case.function, fullgraph=True) if way == "compiled" else case.function
    for flags in mixes:
        with set_to(flags):
            try:
                run = prepare(way, function, tensors, grad)
                results = run()
            # A compiled graph asserts the strides that it was compiled for, which depend on cuDNN's switch.
            except (RuntimeError, AssertionError) as error:
                yield flags, error
                continue
            errors = [normwise([x], [y]) for x, y in zip(results, exact, strict=True)]
            found = Outcome(errors, [x.stride() for x in results], [])
            for x in (tensors[each] for each in case.spoiled or range(len(tensors))):
                place = tuple(size * 3 // 4 for size in x.shape)
                before, x[place] = x[place].clone(), NAN
                found.reached.extend(~each.isfinite() for each in run())
                x[place] = before
        yield flags, found


def faults_of(ours, theirs):
    if not isinstance(ours, Outcome):
        yield f"raises {ours!r}"
        return
    for number, (x, y) in enumerate(zip(ours.errors, theirs.errors, strict=True)):
        if x > FACTOR * y:
            yield f"result {number} errs by {x:.1e}, and PyTorch's by {y:.1e}"
    for number, (x, y) in enumerate(zip(ours.strides, theirs.strides, strict=True)):
        # Unfused attention leaves the keys' gradient transposed, by the accident of its last step.
        if x != y and (number, y[-2:-1]) != (2, (1,)):
            yield f"result {number} has strides {x}, and PyTorch's {y}"
    for number, (x, y) in enumerate(zip(ours.reached, theirs.reached, strict=True)):
        if further := int((x & ~y).sum()):
            tensor, result = divmod(number, len(ours.errors))
            yield f"a NaN in tensor {tensor} reaches {further} more elements of result {result}"


def check(case, way):
    from dotwise.runtime.pipeline import Pipeline

    if way == "traced" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    tensors = case.draw()
    grad = torch.randn_like(case.function(*tensors)) if case.gradients else None
    wide = [
        x.to(torch.promote_types(x.dtype, torch.float64)) if x.dtype != torch.bool else x for x in tensors
    ]
    exact = results_of(case.function, wide, None if grad is None else grad.double())
    plain = dict(outcomes(case, way, tensors, grad, exact, MIXES))
    plain = {flags: found for flags, found in plain.items() if isinstance(found, Outcome)}
    assert plain, "plain PyTorch raises under every mix"

    faults, launches, launch = [], [], Pipeline.__call__
    with dotwise.enabled(), patch.object(Pipeline, "__call__", lambda *x: launches.append(1) or launch(*x)):
        for flags, ours in outcomes(case, way, tensors, grad, exact, list(plain)):
            faults += [(flags, each) for each in faults_of(ours, plain.pop(flags))]
    assert not faults, "\n".join(map(str, faults))
    assert launches or not case.routed


def each_way(cases):
    """Give every case eagerly, and the first one in each of the other ways too."""
    pairs = [(name, way) for number, name in enumerate(cases) for way in WAYS[: 1 if number else None]]
    marks = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]
    return pytest.mark.parametrize(("name", "way"), [pytest.param(*each, marks=marks) for each in pairs])
