"""What `dotwise bench --models` needs to know of a whole program."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Literal

from torch import Tensor, nn


@dataclass(frozen=True)
class Program:
    module: nn.Module
    inputs: tuple[Tensor, ...]
    forward: Callable[..., Tensor]
    """Of the module and the inputs."""
    mode: Literal["infer", "train"] = "infer"
    loss: Callable[..., Tensor] | None = None
    """Of the output and the inputs: a mean over their first dimension."""
    parts: int = 1
    """Into how many the batch is cut for float64, to fit in memory."""
    draw: Callable[[Random], tuple[Tensor, ...]] | None = None
    """Gives inputs of new sizes for each timed step. Errors are then taken on `inputs`."""
    steps: int = 1
    """So many are timed together, so that every mode meets the same sizes in each round."""
    autocast: bool = False
    """Whether its timed steps run under autocast to bfloat16."""


@dataclass(frozen=True)
class Model:
    title: str
    build: Callable[[bool], Program]
    """At full size, or at a size for a CPU."""
    package: str | None = None
