"""What the examples of `dotwise.tune` share: tune a model, and set it beside float32 and TF32.

With no GPU, schemes show on the CPU what the levels and TF32 would do to the result, and nothing is timed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy

import torch
from torch import Tensor, nn

import dotwise

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


@torch.no_grad()
def tune_and_compare(model: nn.Module, x: Tensor, tolerance: float) -> None:
    choices = ("high", "highest") if ON_GPU else ("tf32rn", "fp16x3")
    precisions = dotwise.tune(model, lambda: model(x), tolerance=tolerance, choices=choices)

    exact = deepcopy(model).double()(x.double() if x.is_floating_point() else x)

    def show(name: str, mode: AbstractContextManager) -> None:
        with mode:
            error = (model(x) - exact).norm() / exact.norm()
            print(f"{name:8} error {error:.1e}" + (f", {milliseconds(model, x):.2f} ms" if ON_GPU else ""))

    show("float32", nullcontext())
    show("TF32", tf32_mode() if ON_GPU else dotwise.enabled("tf32rn"))
    show("tuned", dotwise.assign(model, precisions))


@contextmanager
def tf32_mode() -> Iterator[None]:
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def milliseconds(model: nn.Module, x: Tensor, calls: int = 20) -> float:
    """Of one call, after as many to warm up."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in (start, end):
        for _ in range(calls):
            model(x)
        event.record()
    end.synchronize()
    return start.elapsed_time(end) / calls
