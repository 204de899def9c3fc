"""Time, peak memory and error of a whole program's step, in plain float32, in TF32 and under the drop-in."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from math import isfinite
from random import Random

import torch
from torch import Tensor, nn

from dotwise.numerics.judge import normwise
from dotwise.tools.bench.clock import dotwise_set_to, time_in_turns, torch_set_to
from dotwise.tools.bench.models import MODELS
from dotwise.tools.bench.program import Program

# This is the number of timed rounds of each program, of which the median counts.
ROUNDS = 5
CHECKED = 2**26
"""Elements of an output that are checked, in evenly spread rows."""

Mode = Callable[[], AbstractContextManager[None]]
"""A function that gives the context in which one contender runs the program."""


@dataclass(frozen=True)
class StepFigures:
    """The figures of a program's step in one mode."""

    name: str
    milliseconds: float
    speedup: float
    """The speed-up over the first mode."""
    peak_bytes: int | None
    """The peak memory, with the weights and the optimiser's state, or None on a CPU."""
    output_error: float | None
    """The output's normwise error against float64, or None if it is not finite or the program is compiled."""
    gradient_error: float | None
    """The same error of all gradients together. It is None for inference too."""


@dataclass(frozen=True)
class ModelResult:
    """One program's figures in each mode."""

    name: str
    title: str
    skipped: str | None
    """The reason why there are no figures, if there are none."""
    figures: list[StepFigures]
    compiled: str | None = None
    """The mode of `torch.compile`."""


def measure_model(name: str, device: torch.device, compiled: str | None = None) -> ModelResult:
    """Build the program of that name, and measure its step in each mode."""
    model, small = MODELS[name], device.type == "cpu"
    title = f"{model.title} (scaled down)" if small else model.title
    if model.package and not find_spec(model.package):
        return ModelResult(name, title, f"it needs the package {model.package}", [])
    torch.manual_seed(0)
    with device:
        program = model.build(small)
    modes = _modes(device, program.names_highest)
    # Errors are taken without dropout, which would double the compiling.
    errors = [(None, None)] * len(modes) if compiled else _errors(program, list(modes.values()))
    step = _step(program, compiled)
    ways = {each: (mode, partial(step, each)) for each, mode in modes.items()}
    seconds = [each / program.steps for each in time_in_turns(list(ways.values()), device, ROUNDS)]
    figures = [
        StepFigures(each, time * 1e3, seconds[0] / time, _peak(*way, device), *error)
        for (each, way), time, error in zip(ways.items(), seconds, errors, strict=True)
    ]
    return ModelResult(name, title, None, figures, compiled)


def _modes(device: torch.device, names_highest: bool) -> dict[str, Mode]:
    """Return the contenders by name, plain float32 first."""
    modes: dict[str, Mode] = {"PyTorch float32": partial(torch_set_to, "highest")}
    if device.type == "cpu":
        return modes | {"dotwise fp16x3": partial(dotwise_set_to, "highest", "fp16x3")}
    return modes | {
        "PyTorch TF32": partial(torch_set_to, "high"),
        "dotwise": _highest_by_name if names_highest else partial(dotwise_set_to, "highest", None),
    }


@contextmanager
def _highest_by_name() -> Iterator[None]:
    """Switch the drop-in on at "highest", with cuDNN's TF32 allowed as it is by default."""
    with (
        dotwise_set_to("highest", "highest"),
        torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True),
    ):
        yield


def _step(program: Program, compiled: str | None) -> Callable[[str], None]:
    """Return a function of a mode's name that takes the program's timed steps."""
    module, loss = program.module.train(training := program.mode == "train"), program.loss
    randoms = defaultdict[str, Random](partial(Random, 1))

    def forward(mode: str, inputs: tuple[Tensor, ...]) -> Tensor:
        # Looking at the name gives each mode its own graph, with its own tuned kernels and CUDA graph.
        assert mode != ""
        output = program.forward(module, *inputs)
        return loss(output, *inputs) if loss and training else output

    if compiled:
        torch.compiler.reset()
    run = torch.compile(forward, mode=compiled) if compiled else forward
    if program.autocast:
        run = torch.autocast("cuda", torch.bfloat16)(run)
    optimiser = torch.optim.AdamW(module.parameters(), lr=1e-5) if training else None

    def take_steps(mode: str) -> None:
        for _ in range(program.steps):
            result = run(mode, program.draw(randoms[mode]) if program.draw else program.inputs)
            if optimiser:
                result.backward()
                optimiser.step()
                optimiser.zero_grad()

    return take_steps if training else torch.inference_mode()(take_steps)


def _peak(mode: Mode, step: Callable[[], object], device: torch.device) -> int | None:
    """Return the most bytes that PyTorch has allocated during one step, or None on a CPU."""
    if device.type == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    with mode():
        step()
    return torch.cuda.max_memory_allocated(device)


def _errors(program: Program, modes: list[Mode]) -> list[tuple[float | None, float | None]]:
    """Return the errors of the output and the gradients in each mode, without dropout."""
    module, found = program.module.eval(), []
    # cuDNN differentiates a recurrent layer only in training mode.
    module.train(isinstance(module, nn.RNNBase))
    wide = tuple(x.double() if x.is_floating_point() else x for x in program.inputs)
    program.for_float64(copy := deepcopy(module).double())
    exact = _evaluate(program, copy, wide, program.parts)
    del copy
    for mode in modes:
        with mode():
            output, gradients = _evaluate(program, module, program.inputs, 1)
        found.append((_distance(output, exact[0]), _distance(gradients, exact[1])))
    return found


def _evaluate(
    program: Program, module: nn.Module, inputs: tuple[Tensor, ...], parts: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Return a sample of the output, and the gradients."""
    outputs = []
    for part in zip(*(x.chunk(parts) for x in inputs), strict=True):
        with torch.set_grad_enabled(program.mode == "train"):
            outputs.append(program.forward(module, *part))
        if program.mode == "train" and program.loss:
            (program.loss(outputs[-1], *part) / parts).backward()
    rows = (outputs[0] if parts == 1 else torch.cat(outputs)).detach().flatten(0, -2)
    gradients = [each.grad for each in module.parameters() if each.grad is not None]
    module.zero_grad()
    return [rows[:: -(-rows.numel() // CHECKED)].clone()], gradients


def _distance(found: list[Tensor], exact: list[Tensor]) -> float | None:
    """Return the normwise error of all tensors together, or None if there are none or it is not finite."""
    if not exact:
        return None
    error = normwise(found, exact)
    return error if isfinite(error) else None
