"""The state that the function given to `tune` may change as it runs, and the way to put it back."""

import random
from contextlib import ExitStack

import numpy
import torch
from torch import Tensor, nn

from dotwise.runtime.compat import nn_modules


class Saved:
    """A model's weights, buffers, gradients and modes, and every random generator's state."""

    def __init__(self, model: nn.Module) -> None:
        self._modes = [(each, each.training) for each in model.modules()]
        self._bound = [(each, *entry) for each in model.modules() for entry in nn_modules.tensors_of(each)]
        self._grads = [(x, x.grad) for x in model.parameters()]
        tensors = [*model.parameters(), *model.buffers()]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has lazy modules with no weights yet; call it once before tuning")
        # The copies lie on the CPU, since a large model leaves no room for them on its GPU.
        self._values = [(x, _plain(x), _distinct(_plain(x)).to("cpu", copy=True)) for x in tensors]
        self._changed = False
        self._random = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        gpus = {x.device for x in tensors if x.device.type != "cpu"}
        if torch.cuda.is_initialized():
            gpus.add(torch.device("cuda", torch.cuda.current_device()))
        self._generators = [(x, torch.get_device_module(x).get_rng_state(x)) for x in gpus]

    def begin_run(self) -> None:
        """Set the gradients to zero, or those of earlier steps would hide the difference."""
        self._changed = True
        for x, grad in self._grads:
            x.grad = None if grad is None else torch.zeros_like(grad)

    def restore(self) -> None:
        """Put everything back. A step that fails stops no other, and an interrupted call can be repeated."""
        if self._changed:
            with ExitStack() as steps:
                for step in (self._restore_generators, self._restore_grads, self._restore_values):
                    steps.callback(step)
                self._restore_modules()
            self._changed = False

    def _restore_modules(self) -> None:
        for module, training in self._modes:
            module.training = training
        for module, name, x, is_cache in self._bound:
            # A cache is a buffer that `state_dict` leaves out. One that has grown goes with attributes that
            # say so, and those are not ours to put back.
            grown = is_cache and getattr(getattr(module, name), "shape", None) != getattr(x, "shape", None)
            if getattr(module, name) is not x and not grown:
                setattr(module, name, x)

    def _restore_values(self) -> None:
        for x, data, value in self._values:
            if _layout(_plain(x)) != _layout(data):
                x.data = data
            with torch.inference_mode(x.is_inference()):
                _distinct(_plain(x)).copy_(value)

    def _restore_grads(self) -> None:
        for x, grad in self._grads:
            x.grad = grad

    def _restore_generators(self) -> None:
        random.setstate(self._random[0])
        numpy.random.set_state(self._random[1])
        torch.set_rng_state(self._random[2])
        for device, state in self._generators:
            torch.get_device_module(device).set_rng_state(state, device)


def _plain(x: Tensor) -> Tensor:
    """Return this process's part of a tensor, to which a write does not spoil a graph that the user holds."""
    return getattr(x.data, "to_local", lambda: x.data)()


def _layout(x: Tensor) -> tuple:
    return x.shape, x.dtype, x.stride() if x.layout is torch.strided else ()


def _distinct(x: Tensor) -> Tensor:
    """Return each element of an expanded tensor once, since only that can be written to."""
    return x[tuple(slice(None if each else 1) for each in x.stride())] if 0 in _layout(x)[2] else x
