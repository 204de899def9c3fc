"""`dotwise::convolution` and `convolution_backward`, for a graph that holds a precision.

They are written below autograd, and so need no derivatives. Saved graphs hold these schemas, so a change
needs a new overload. `past_the_drop_in` calls a function unseen by our hooks. `follow_route` runs a route,
and gives None for a result if that ends at PyTorch's kernel.
"""

from typing import Any

import torch
from torch import Tensor

from dotwise.ops.base import follow_route
from dotwise.ops.conv import pipeline
from dotwise.ops.conv.arguments import Arguments
from dotwise.ops.conv.lookup import route_of
from dotwise.ops.library import library
from dotwise.runtime.bypass import past_the_drop_in

_FORWARD = (
    "Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, "
    "bool transposed, SymInt[] output_padding, SymInt groups"
)

for _schema in (
    f"convolution({_FORWARD}, str? precision) -> Tensor",
    f"convolution_backward({_FORWARD}, Tensor grad, bool[] wanted, str? precision) -> Tensor[]",
):
    library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])
forward, backward = torch.ops.dotwise.convolution.default, torch.ops.dotwise.convolution_backward.default


def record(given: Arguments, precision: str | None) -> Any:
    """Call our operator in place of PyTorch's, and return the results in the form that PyTorch's has."""
    if given.grad is None:
        return forward(*given[:9], precision)
    results = iter(backward(*given, precision))
    return tuple(next(results) if wanted else None for wanted in given.wanted)


def _unpack(arguments: tuple) -> Arguments:
    given = Arguments(*arguments[:-1])
    return given._replace(wanted=tuple(given.wanted))


def _wanted(given: Arguments, result: Any) -> Tensor | list[Tensor]:
    """Drop the gradients that are not wanted, since our backward operator returns a list of tensors."""
    return (
        result
        if given.grad is None
        else [x for x, wanted in zip(result, given.wanted, strict=True) if wanted]
    )


def _compute(*arguments: Any) -> Tensor | list[Tensor]:
    """Run either operator on real memory."""
    given = _unpack(arguments)
    result = past_the_drop_in(follow_route, route_of(given, arguments[-1]), pipeline.run, given)[1]
    return _wanted(given, past_the_drop_in(given.by_torch) if result is None else result)


def _shapes(*arguments: Any) -> Tensor | list[Tensor]:
    """Return the results of either operator for fake tensors."""
    return _wanted(given := _unpack(arguments), given.by_torch())


for _operator in (forward, backward):
    library.impl(_operator, _compute, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _shapes, lib=library)
