"""Find a call's route, once for each combination of shapes, strides, options and settings."""

from typing import Any

import torch

from dotwise.hardware import Gpu
from dotwise.ops.conv.arguments import Arguments, describe
from dotwise.ops.conv.route import Request, Route, find_route, leave
from dotwise.runtime import compat
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import imitation_for
from dotwise.runtime.settings import convolution_setting, torch_setting


def route_of(given: Arguments, precision: str | None) -> Route:
    """For dense float32 tensors on one device."""
    input, weight, bias, stride, padding, dilation, transposed, extra, groups, grad, wanted = given
    if not input.is_cuda:
        # Which kernel PyTorch picks there, and so the result's strides, depends on more than is worth a key.
        return _decide(given, precision, input.device)
    found = _slot(
        (input.shape, input.stride(), input.data_ptr() % 16, input.get_device()),
        (weight.shape, weight.stride(), weight.data_ptr() % 16),
        bias is None or (bias.shape, bias.stride()),
        grad is None or (grad.shape, grad.stride(), grad.data_ptr() % 16, wanted),
        (*stride, None, *padding, None, *dilation, transposed, *extra, None, groups),
        precision,
        convolution_setting("cuda", precision),
        torch_setting("cuda"),
        compat.cudnn_is_enabled(),
    )
    if not found:
        found.append(_decide(given, precision, input.device))
    return found[0]


def route_on(given: Arguments, precision: str | None, card: Gpu) -> Route:
    """The one that the drop-in would take, were the tensors on that card. It is not to be run."""
    return _decide(given, precision, torch.device("cuda"), card)


@cache_routes
def _slot(*_: Any) -> list[Route]:
    return []


def _decide(given: Arguments, precision: str | None, device: torch.device, card: Gpu | None = None) -> Route:
    if isinstance(layer := describe(given, forecast=card is not None and not given.input.is_cuda), str):
        return leave(layer, device, precision)
    settings = convolution_setting(device.type, precision), torch_setting(device.type)
    return find_route(
        Request(layer, device, precision, *settings, imitation_for(device.type, precision), card=card)
    )
