"""What a run of the user's may change, and putting it back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import torch
from torch import Tensor, nn

from dotwise.runtime import compat


class Saved:
    """A model's weights, buffers, gradients and modes, and every random generator's state."""

    def __init__(self, model: nn.Module) -> None:
        self._modes = [(each, each.training) for each in model.modules()]
        self._bound = [(each, *entry) for each in model.modules() for entry in compat.tensors_of(each)]
        self._grads = [(x, x.grad) for x in model.parameters()]
        tensors = [*model.parameters(), *model.buffers()]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has lazy modules with no weights yet; call it once before tuning")
        # The copies lie on the CPU, since a large model leaves no room for them on its GPU.
        self._values = [(x, _plain(x).to("cpu", copy=True)) for x in tensors]
        self._random = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        gpus = {x.device for x in tensors if x.device.type != "cpu"}
        if torch.cuda.is_initialized():
            gpus.add(torch.device("cuda", torch.cuda.current_device()))
        self._generators = [(x, torch.get_device_module(x).get_rng_state(x)) for x in gpus]

    @contextmanager
    def from_the_start(self) -> Iterator[None]:
        """Gradients begin at zero, or those of earlier steps would hide the difference."""
        for x, grad in self._grads:
            x.grad = None if grad is None else torch.zeros_like(grad)
        try:
            yield
        finally:
            self._restore()

    def _restore(self) -> None:
        for module, training in self._modes:
            module.training = training
        for module, name, x, is_cache in self._bound:
            # A cache that has grown goes with attributes that say so, and those are not ours to put back.
            grown = is_cache and getattr(getattr(module, name), "shape", None) != getattr(x, "shape", None)
            if getattr(module, name) is not x and not grown:
                setattr(module, name, x)
        for x, value in self._values:
            if _plain(x).shape != value.shape:
                x.data = value.to(x.device, copy=True)
            with torch.inference_mode(x.is_inference()):
                _plain(x).copy_(value)
        for x, grad in self._grads:
            x.grad = grad
        random.setstate(self._random[0])
        numpy.random.set_state(self._random[1])
        torch.set_rng_state(self._random[2])
        for device, state in self._generators:
            torch.get_device_module(device).set_rng_state(state, device)


def _plain(x: Tensor) -> Tensor:
    """This process's part of it. A write to that does not spoil a graph that the user still holds."""
    return getattr(x.data, "to_local", lambda: x.data)()
