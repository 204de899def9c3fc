"""The estimated time of each module's own calls, forward and backward, at each choice.

A choice is one of the precisions that `tune` may pick. A watcher is shown each call that the drop-in sees,
and a region is the call of one module. A module is widening if it would run in 16 bits without its
assignment. Where PyTorch runs a call by further calls, those are counted in its place.

An `Original` is PyTorch's kernel, ready to run on a call's arguments. `must_be_highest` is true where PyTorch
has switched TF32 off for a step of its own. `on_our_own` runs a function unseen by the drop-in and by any
`__torch_function__`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from dotwise.hardware import devices
from dotwise.numerics.schemes import FP16X1, IEEE, SCHEMES, Scheme
from dotwise.ops.base import Call, Counted, Operator, Route
from dotwise.ops.names import OTHER_OPERATORS
from dotwise.override.hooks import Original, on_our_own, run_by
from dotwise.override.narrow_models import is_widening
from dotwise.runtime import regions
from dotwise.runtime.cost import rate_of
from dotwise.runtime.regions import regions_of
from dotwise.runtime.settings import must_be_highest, torch_setting

STAND_IN = "sm_90"
"""The target whose rates rank the schemes on a device that has none in the table."""


class Costs:
    """A watcher for one run in which each of these modules has a precision of its own."""

    others = Operator(OTHER_OPERATORS)

    def __init__(self, modules: Mapping[str, nn.Module], choices: Sequence[str]) -> None:
        self._modules, self._choices = modules, choices
        self._names: dict[regions.Region, str] = {}
        self.seconds = defaultdict[str, list[float]](lambda: [0.0] * len(choices))
        """Each module's seconds at each choice, by its name, in the order of the modules' first calls."""
        self._narrow_seconds = defaultdict[str, float](float)
        self._narrow: set[str] = set()

    def with_16_bits(self) -> dict[str, list[float]] | None:
        """Return `seconds` with no assignment as a last choice, or None if nothing would run in 16 bits."""
        if not self._narrow:
            return None
        return {
            name: [*seconds, self._narrow_seconds[name] if name in self._narrow else seconds[0]]
            for name, seconds in self.seconds.items()
        }

    def left(self, call: Call, reason: str, pytorch_kernel: Original) -> Any:
        result = pytorch_kernel()
        if not call.makes_inner_calls and not call.why_declined():
            self._add(call, pytorch_kernel)
        return result

    def routed(self, call: Call, route: Route, pytorch_kernel: Original) -> Any:
        if route.scheme or not call.makes_inner_calls:
            self._add(call, pytorch_kernel)
        return run_by(route, call, pytorch_kernel)

    def counted(self, count: Callable[[Any], Counted], pytorch_kernel: Original) -> Any:
        return pytorch_kernel()

    def _add(self, call: Call, pytorch_kernel: Original) -> None:
        """Add a call's time at each choice to the module that makes it."""
        self._names = self._names or {y: name for name, x in self._modules.items() for y in regions_of(x)}
        if (region := regions.in_force()) in self._names:
            name = self._names[region]
            self._narrow_seconds[name] += _seconds_by_rate(call, FP16X1)
            if is_widening():
                self._narrow.add(name)
            seconds, device_type = self.seconds[name], pytorch_kernel.tensors[0].device.type
            for place, choice in enumerate(self._choices):
                seconds[place] += on_our_own(_seconds, call, choice, device_type)


def _seconds(call: Call, precision: str, device_type: str) -> float:
    """Estimate a call's time at a precision, by the card's forecast if it has rates, or else by its FLOPs."""
    if must_be_highest(precision):
        precision = "highest"
    route = call.route(precision)
    if device_type == "cuda" and route.machine.gpu and route.machine.gpu.target.rates:
        return call.forecast(precision, route.machine.gpu).dotwise_seconds
    scheme = SCHEMES["tf32"] if device_type == "cuda" and torch_setting(device_type) == "tf32" else IEEE
    return _seconds_by_rate(call, route.scheme or scheme)


def _seconds_by_rate(call: Call, scheme: Scheme) -> float:
    """Return the time of a call's FLOPs at the scheme's rate on the stand-in card."""
    card = devices.usual_card(STAND_IN)
    return call.flops / (rate_of(scheme, card.rates) * card.sms)
