"""The record that `dotwise bench --models` needs of a whole program."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, Literal

from torch import Tensor, nn


@dataclass(frozen=True)
class Program:
    """A program that has been built: its module, its inputs, and how a step runs."""

    module: nn.Module
    inputs: tuple[Tensor, ...]
    forward: Callable[..., Tensor]
    """A function of the module and the inputs that gives the output."""
    mode: Literal["infer", "train"] = "infer"
    loss: Callable[..., Tensor] | None = None
    """A function of the output and the inputs that gives a mean over their first dimension."""
    parts: int = 1
    """The number of parts into which the batch is cut for float64, to fit in memory."""
    draw: Callable[[Random], tuple[Tensor, ...]] | None = None
    """A function that gives inputs of new sizes for each timed step. Errors are then taken on `inputs`."""
    steps: int = 1
    """The number of steps that are timed together, so that every mode meets the same sizes in each round."""
    autocast: bool = False
    """Whether its timed steps run under autocast to bfloat16."""
    names_highest: bool = False
    """Whether dotwise runs it under `enable("highest")`, with cuDNN's TF32 left on as it is by default."""
    for_float64: Callable[[Any], object] = lambda _: None
    """A function that prepares the module's copy in float64, where its own steps do not take that type."""


@dataclass(frozen=True)
class Model:
    """A program's entry in the benchmark's list, which is built only if it is run."""

    title: str
    build: Callable[[bool], Program]
    """A function that builds the program at full size, or if given True at a size for a CPU."""
    package: str | None = None
    """The package that it needs beside dotwise, if any."""


def class_loss(logits: Tensor, _: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, labels)


def classifier_training(model: nn.Module, inputs: tuple[Tensor, ...], parts: int = 1) -> Program:
    """Return the training of a classifier, whose `inputs` are a batch of images and their labels."""
    return Program(
        model, inputs, forward=lambda m, images, _: m(images), mode="train", loss=class_loss, parts=parts
    )
