"""Find a call's route, once for each combination of shapes, strides, options and settings.

A route says who runs each pass of the call. `OwnFlags` are the cuDNN flags that a traced call carries among
its arguments. An imitation is set where Triton's interpreter stands in for a GPU. A `Request` holds all that
a route depends on.
"""

from typing import Any

import torch

from dotwise.hardware import Gpu
from dotwise.ops.conv.arguments import Arguments, OwnFlags, describe_layer
from dotwise.ops.conv.route import Request, Route, find_route, route_to_pytorch
from dotwise.runtime.compat import cudnn
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import imitation_for
from dotwise.runtime.settings import cudnn_setting, setting_in_force


def route_of(given: Arguments, precision: str | None, flags: OwnFlags | None = None) -> Route:
    """Return the route of dense float32 tensors on one device."""
    input, weight, bias, stride, padding, dilation, transposed, extra, groups, grad, wanted = given
    if not input.is_cuda:
        # Which kernel PyTorch picks there, and so the result's strides, depends on more than is worth a key.
        return _decide(given, precision, input.device, flags)
    found = _slot(
        (input.shape, input.stride(), input.data_ptr() % 16, input.get_device()),
        (weight.shape, weight.stride(), weight.data_ptr() % 16),
        bias is None or (bias.shape, bias.stride()),
        grad is None or (grad.shape, grad.stride(), grad.data_ptr() % 16, wanted),
        (*stride, None, *padding, None, *dilation, transposed, *extra, None, groups),
        precision,
        flags or cudnn_setting("cuda", precision),
        setting_in_force("cuda", precision),
        cudnn.is_enabled(),
    )
    if not found:
        found.append(_decide(given, precision, input.device, flags))
    return found[0]


def route_on(given: Arguments, precision: str | None, card: Gpu) -> Route:
    """Return the route that the drop-in would take, were the tensors on that card. It is not to be run."""
    return _decide(given, precision, torch.device("cuda"), None, card)


@cache_routes
def _slot(*_: Any) -> list[Route]:
    """Return the list that holds the route for these traits. It is empty at their first call."""
    return []


def _decide(
    given: Arguments,
    precision: str | None,
    device: torch.device,
    flags: OwnFlags | None,
    card: Gpu | None = None,
) -> Route:
    """Describe a call as numbers, read PyTorch's settings, and route it."""
    if isinstance(layer := describe_layer(given, forecast=card is not None and not given.input.is_cuda), str):
        return route_to_pytorch(layer, device, precision)
    allowed = None if flags is None else flags.tf32
    settings = cudnn_setting(device.type, precision, allowed), setting_in_force(device.type, precision)
    if flags is not None and flags.cudnn != cudnn.is_enabled() and device.type == "cuda":
        # PyTorch's choice of kernel can only be asked under the present switch, so either flag may count.
        if precision is None:
            return route_to_pytorch("it was traced with cuDNN switched the other way", device, precision)
        settings = "tf32", "tf32"
    return find_route(
        Request(layer, device, precision, *settings, imitation_for(device.type, precision), card=card)
    )
