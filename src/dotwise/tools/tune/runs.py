"""Run the function given to `tune` at some precisions, and compare the results with those of the finest."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dotwise.numerics.judge import as_float64, element_errors
from dotwise.override.assignment import Assignment
from dotwise.runtime.compat import storage
from dotwise.tools.tune.state import Saved


class Runs:
    """The runs of one search. `finest` holds the results that the others are compared with."""

    def __init__(self, model: nn.Module, run: Callable[[], Any], on_run: Callable[[], None]) -> None:
        self._model, self._run, self._on_run, self._saved = model, run, on_run, Saved(model)
        self.count, self.finest = 0, list[Tensor]()
        self._assignment = Assignment()

    def put_back(self) -> None:
        """Undo the last run, wherever it has stopped."""
        self._assignment.remove()
        self._saved.restore()

    def results(self, precisions: Mapping[str, str]) -> list[Tensor]:
        """Run the function with these precisions, put the model back, and return copies of its float
        tensors."""
        try:
            self._assignment = Assignment()
            self._saved.begin_run()
            self._assignment.apply(self._model, precisions)
            given = self._run()
            # They may be gradients or buffers, which are about to be put back.
            found = [_whole(x).clone() for x in _tensors(given) if x.is_floating_point() or x.is_complex()]
        finally:
            self.put_back()
        self.count += 1
        self._on_run()
        if not any(x.numel() for x in found):
            raise TypeError(
                f"run() returned no float tensor, but {_described(given)}; "
                "return the outputs, forces or gradients that you care about"
            )
        return found

    def distance(self, precisions: Mapping[str, str]) -> float:
        """Return the normwise distance of the tensor that moves most."""
        found = self.results(precisions)
        if [x.shape for x in found] != [x.shape for x in self.finest]:
            return float("inf")
        return max(_normwise(x, y) for x, y in zip(found, self.finest, strict=True))


def _tensors(given: Any) -> list[Tensor]:
    """Return the tensors in nested lists, dicts and dataclasses."""
    found = []
    for each in storage.leaves(given):
        if isinstance(each, Tensor):
            found.append(each)
        elif is_dataclass(each) and not isinstance(each, type):
            found += _tensors([getattr(each, field.name) for field in fields(each)])
    return found


def _whole(x: Tensor) -> Tensor:
    """Return a tensor as a plain and dense one, gathered from all ranks if it is sharded."""
    x = getattr(x.detach(), "full_tensor", x.detach)()
    return x if x.layout == torch.strided else x.to_dense()


def _normwise(x: Tensor, finest: Tensor) -> float:
    """Return a result's normwise distance from the finest.

    An Inf that both have must not hide the other values.
    """
    error = element_errors(as_float64(x), as_float64(finest)).norm().item()
    size = as_float64(finest).abs().nan_to_num(0, 0).norm().item()
    return error and (error / size if size else float("inf"))


def _described(given: Any) -> str:
    if isinstance(given, Tensor):
        return f"one of {given.dtype} with {given.numel()} elements"
    return "None" if given is None else f"a {type(given).__name__}"
