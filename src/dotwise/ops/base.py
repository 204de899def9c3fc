"""What an operator gives, so that the drop-in, the report, `explain` and `dotwise bench` can serve it.

A call is routed, and then run by `follow_route`. If a kernel fails, it is barred from all routes, and the
call is routed again. A route to our kernels ends in a pipeline: a plan's compiled kernels with the sizes of
one shape. A shortcut launches a repeated call with no further checks.

A watcher, such as the report, is shown each call that the drop-in sees. `DOTWISE` names our own coarse
schemes as the cause of an error. `HANDING_BACK` is the host's time for a hook that leaves its call to
PyTorch. A choice's `rules` estimate one pass: `plain_time` without dotwise, `mode_time` with TF32 all on or
all off, and `declined_time` if it is left to PyTorch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch

from dotwise.hardware import Gpu, Rates
from dotwise.numerics.judge import Judging, Relative
from dotwise.numerics.schemes import Level, Scheme, is_float32
from dotwise.ops.names import DOTWISE
from dotwise.ops.policy import Choice, Engine
from dotwise.runtime import fallback
from dotwise.runtime.compat import flags
from dotwise.runtime.compiling_ahead import Common
from dotwise.runtime.cost import HANDING_BACK
from dotwise.runtime.machine import Machine
from dotwise.runtime.settings import setting_in_force

_Route = TypeVar("_Route", bound="Route")

ErrorBaseline = Literal["pytorch", "model"] | None
"""The source of float32's usual error: PyTorch's result, or a model of it where PyTorch would use TF32."""

RETRIED_ERRORS = (torch.OutOfMemoryError, fallback.KernelError)
"""A shortcut that raises one of these has written nothing, so the call goes through `follow_route`."""


@dataclass(eq=False)
class Route:
    """Who runs a call, and why."""

    precision: Level | Scheme
    machine: Machine
    engine: Engine
    reason: str
    scheme: Scheme | None = None
    """The scheme that runs, or None on PyTorch's kernel."""
    plan: Any = None
    """The kernels and their tiles, which `explain` prints, or None on PyTorch's kernel."""
    choices: tuple[Choice, ...] = ()
    """The policy's choice for each pass of the call. There is none for a call that the policy never saw."""
    request: Any = None
    """The named tuple that this route answers. It has a field `short_of_memory`, and a method `route`."""
    pipelines: dict[Any, Callable] = field(default_factory=dict, init=False)
    """The pipelines that have been built for this route."""

    def again(self: _Route, short_of_memory: bool) -> _Route:
        """Return the route of the same call, without the kernels that have been barred since."""
        return self.request._replace(short_of_memory=short_of_memory).route()

    def coarse(self, is_left: bool = False) -> str | None:
        """Return what would err more than float32 in any pass: on this route, or if the call `is_left`."""
        if self.scheme and not is_left and not is_float32(self.scheme.name):
            return DOTWISE
        has_tf32 = self.machine.gpu is not None and self.machine.gpu.target.has_tf32
        theirs = (x.rules.tf32_library(not is_left) for x in self.choices if is_left or x.engine == "torch")
        return next(filter(None, theirs), None) if has_tf32 else None


class Forecast(NamedTuple):
    """A call's route on some card, and its estimated seconds there."""

    scheme: Scheme | None
    """The scheme that would run, or None on PyTorch's kernel."""
    reason: str
    host: float
    """What the drop-in adds to the host's time."""
    dotwise_seconds: float
    """The seconds under the drop-in."""
    pytorch_seconds: float
    """PyTorch's seconds under the program's own flags."""
    float32: float
    """PyTorch's seconds with its flags for TF32 all off."""
    tf32: float
    """PyTorch's seconds with its flags for TF32 all on."""
    coarse: str | None = None
    """What would run the call with more than float32's error, if anything would."""

    @classmethod
    def constant(cls, reason: str, host: float, seconds: float) -> "Forecast":
        """Return the forecast of a call that takes the same time with dotwise and under any flags."""
        return cls(None, reason, host, seconds, seconds, seconds, seconds)


class Call(ABC, Generic[_Route]):
    """One call of an operator, with its arguments. `str` of it heads what `explain` prints."""

    __slots__ = ()

    bound_relative_to: str
    """The magnitudes that the call's bound is relative to, as `explain` prints them."""
    makes_inner_calls = False
    """Whether PyTorch's kernel makes further calls that the drop-in sees, which the report counts instead."""
    new_shape_host = 400e-6
    """The host's seconds for the first routed call of a shape."""
    precision: str | None = None
    """A precision that the call has brought along, which holds over the drop-in's."""

    @property
    @abstractmethod
    def label(self) -> str:
        """The call's shape, as the report lists it."""

    @property
    @abstractmethod
    def flops(self) -> float:
        """The call's FLOPs, by the usual count for its operator."""

    def factors(self) -> tuple[torch.Tensor, ...]:
        """Return the two operands of a plain product, and nothing for any other call."""
        return ()

    def why_declined(self) -> str | None:
        """Return why the call is PyTorch's at any precision, or None. PyTorch then raises its own errors."""
        return None

    @abstractmethod
    def route(self, precision: str | None) -> _Route:
        """Return who would run the call on its own device, at that precision."""

    @abstractmethod
    def run(self, route: _Route) -> Any:
        """Run a route that is not PyTorch's, or return None if the values turn out to need PyTorch's kernel.

        A failure leaves the arguments as they were.
        """

    def shortcut(self, route: _Route) -> Callable[..., Any] | None:
        """After `run`, return a function that takes the aten operator's arguments and only launches.

        It gets calls of the same signature, and gives their finished result, or None if it cannot.
        """
        return None

    def run_out_of_place(self, route: _Route) -> Any:
        """Run the same kernels as `run`, with no argument changed."""
        return self.run(route)

    def finish(self, result: Any) -> Any:
        """Apply any step after `run` that the bound does not cover, such as an activation."""
        return result

    def trace(self, precision: str | None) -> Any:
        """Return the finished result in operators that a graph can hold, or None to leave the call as it
        is."""
        return None

    @abstractmethod
    def run_pytorch(self) -> Any:
        """Return what PyTorch's kernel gives in place of `run`, with no argument changed."""

    def baseline(self) -> Callable[[], Any]:
        """Return the function that is timed in place of `run`. Whatever it needs first is done here."""
        return self.run_pytorch

    @abstractmethod
    def judge(self, quick: bool) -> Judging:
        """Return the float64 reference for the arguments as they are now.

        A `quick` one holds a small sample.
        """

    @abstractmethod
    def bound(self, route: _Route) -> Relative | None:
        """Return each element's greatest error as the judge takes it, or None if nothing is promised."""

    def error_baseline(self, route: _Route) -> ErrorBaseline:
        """Return the baseline error that `--check` compares this call's with, or None if there is none."""
        return "pytorch"

    @abstractmethod
    def route_on(self, precision: str | None, gpu: Gpu) -> _Route | None:
        """Return the route that it would take were its tensors on that card, or None if none is sought."""

    def unrouted_time(self, gpu: Gpu) -> float:
        """Return PyTorch's seconds for a call that the policy never sees, such as one in bfloat16."""
        return 0.0

    def forecast(self, precision: str | None, gpu: Gpu, reason: str | None = None) -> Forecast:
        """Estimate it on a card that has rates. With a `reason`, it is left to PyTorch."""
        route = self.route_on(precision, gpu)
        why, choices = reason or (route.reason if route else ""), route.choices if route else ()
        if route is None or not choices:
            return Forecast.constant(why, HANDING_BACK, self.unrouted_time(gpu))
        theirs = sum(x.rules.plain_time(gpu) for x in choices)
        modes = False, not flags.tf32_is_suspended()
        float32, tf32 = (sum(x.rules.mode_time(gpu, mode) for x in choices) for mode in modes)
        if reason:
            return Forecast(
                None, why, HANDING_BACK, theirs, theirs, float32, tf32, route.coarse(is_left=True)
            )
        times = [x.rules.time(x.plan, gpu) if x.plan else (x.rules.declined_time(gpu), 0) for x in choices]
        ours, host = map(sum, zip(*times, strict=True))
        return Forecast(
            route.scheme, why, max(host, HANDING_BACK), ours, theirs, float32, tf32, route.coarse()
        )

    def least_seconds(self, route: _Route) -> float | None:
        """Return the least seconds that our kernels could take at the hardware table's rates, if it has
        any."""
        return None


class Taken(NamedTuple):
    """An aten operator that the drop-in may take. Both functions get that operator's own arguments."""

    parse: Callable[..., Call]
    """A function that turns the operator's arguments into a `Call`."""
    too_small: Callable[..., bool]
    """A quick test of dtype and size, without the keyword arguments, true only of calls that no level routes.

    It is asked only while PyTorch's setting will do for the level.
    """
    allows_tf32: Callable[..., bool] = lambda *_: False
    """Whether the arguments themselves allow PyTorch's kernel TF32, whatever its flags say."""
    hooked: bool = True
    """Whether the operator gets a hook. One that only calls a hooked operator is taken in graphs alone."""
    flags: Callable[[str], Callable[[], Hashable] | None] = lambda _: None
    """Given a type of device, this returns a function that reads the flags which a route depends on.

    If it returns None, each call is routed anew.
    """


class Counted(NamedTuple):
    """A call that always stays PyTorch's, for the report."""

    label: str
    flops: float
    why: str
    out_of_reach: bool
    """Whether it might gain from an operator that dotwise lacks."""
    rate: Callable[[Rates], float] = lambda rates: rates.fp32
    """The FLOP/s of PyTorch's kernel on one SM, for a prediction."""
    tf32_rate: Callable[[Rates], float] | None = None
    """The FLOP/s of PyTorch's kernel on one SM in TF32, or None if no flag can ask for that."""
    coarse: str | None = None
    """The library that runs the call in TF32 under the present flags, or None."""
    least_seconds: float = 0
    """The time of the kernels that must run one after the other, however small."""

    def forecast(self, gpu: Gpu, traffic: float = 0) -> Forecast:
        """Estimate the call on a card that has rates, given the seconds that its memory traffic takes."""
        float32, tf32 = (
            max(self.flops / (rate(gpu.rates) * gpu.sms), traffic, self.least_seconds)
            for rate in (self.rate, self.tf32_rate or self.rate)
        )
        own = tf32 if self.coarse else float32
        return Forecast(None, self.why, 0, own, own, float32, tf32, self.coarse)


class Offer(NamedTuple):
    """What the drop-in gives along with a call of a composite operator."""

    precision: str | None
    reason: str | None
    """The reason why the call must stay PyTorch's, or None."""
    run_pytorch: Callable[[], Any]
    """A function that runs PyTorch's steps, whose calls the drop-in sees in their turn."""
    note: Callable[[Counted], None] | None
    """A function that adds a row to a watcher's report, or None without a watcher.

    With a watcher, the work must go through the operators that are listed as `watched`, or through `run`.
    """
    run: Callable[[Call, Route, torch.Tensor], Any]
    """A function that follows a call's route on the device of a tensor, and shows the call to any watcher.

    It returns None if the route ends at PyTorch's kernel. A backward pass may keep it.
    """


class Composite(NamedTuple):
    """An aten operator that is made of others, and that the drop-in meets above autograd."""

    take: Callable[..., Any]
    """A function that returns the differentiable result, given an `Offer` and the call's arguments."""
    too_small: Callable[..., bool]
    """A quick test of dtype and size, as in `Taken`."""
    on_a_gpu: Callable[..., tuple[Call, Call] | None]
    """A function of the arguments that returns both passes for a forecast, or None if the arguments are
    wrong."""


@dataclass(frozen=True)
class Case:
    """Operands for the benchmark."""

    name: str
    load: Callable[[torch.device], tuple[Any, ...]]


@dataclass(frozen=True)
class Contender:
    """One way to compute a case."""

    name: str
    prepare: Callable[..., Callable[[], Any] | None]
    """A function of the operands that returns what to time, or None if this contender cannot take them."""
    setting: str = "highest"
    """PyTorch's matmul precision while it runs. cuDNN may use TF32 at any but the highest."""
    drop_in: str | None = None
    """The precision at which the drop-in is on meanwhile, if it is."""


@dataclass(frozen=True)
class Benchmark:
    """What `dotwise bench` needs to time an operator."""

    call: Callable[..., Call]
    """A function that makes the call of a case's operands."""
    suites: Mapping[str, Callable[[], list[Case]]]
    """Functions that list cases, by the name that `--suite` takes."""
    contenders: Callable[[torch.device, str, bool], list[Contender]]
    """A function of a device, a level and whether to add peers. It lists PyTorch's float32 first, and
    "dotwise"."""


Trial = Callable[[], tuple[Call, Any]]
"""A function that gives a small call, and a route of it on our kernels."""


@dataclass(frozen=True)
class Operator:
    """All that the rest of dotwise knows of an operator. Aten's names are written as "mm" or "mm.out"."""

    name: str
    taken: Mapping[str, Taken] = field(default_factory=dict)
    """The aten operators that the drop-in may take."""
    counted: Mapping[str, Callable[..., Counted]] = field(default_factory=dict)
    """Each function gets PyTorch's result, and then the call's positional arguments."""
    callers: tuple[str, ...] = ()
    """Operators whose kernels call those that are taken, so that a prediction must look inside."""
    on_meta: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """For each caller whose kernel calls nothing on "meta" tensors, a function that makes the calls of
    other devices. It returns the call's result where that kernel cannot, and otherwise None."""
    composites: Mapping[str, Composite] = field(default_factory=dict)
    """The aten operators that are made of others, and that the drop-in may take whole."""
    watched: Mapping[str, Taken] = field(default_factory=dict)
    """The operators in dotwise's own namespace that the composites call. Only a watcher needs to see them."""
    without_casts: Mapping[str, Callable[..., torch.Tensor | None]] = field(default_factory=dict)
    """By the name of a PyTorch function, one that gives its float32 result without upcasting operands."""
    benchmark: Benchmark | None = None
    setting: Callable[[str, str | None], str] = setting_in_force
    """A function of the device's type and the named precision that tells how PyTorch's kernel would
    compute."""
    trials: Callable[[torch.device], list[Trial]] = lambda _: []
    """A function that lists trials which between them reach its kernels on a device, for `dotwise
    calibrate`."""
    common_launches: Common | None = None
    """A function of the launches that idle cores compile at once when the kernel cache is empty."""


def follow_route(route: _Route, run: Callable[..., Any], *arguments: Any) -> tuple[_Route, Any]:
    """Call `run(route, *arguments)`. Return the route that succeeded, and the result or None if it is
    PyTorch's.

    A kernel that fails is barred, and the call is routed again. A level's call that runs out of memory, or
    whose kernels cannot be checked now, takes a route that needs neither.
    """
    failures: list[fallback.Failure] = []
    result, hindrance = None, ""
    while route.engine != "torch":
        try:
            result = run(route, *arguments)
            break
        except fallback.KernelError as error:
            # A route that holds a barred kernel is a fault of ours, and would be taken for ever.
            if fallback.is_strict() or route.machine.gpu is None or error.failure in failures:
                raise
            failures.append(error.failure)
            fallback.bar(route.machine.gpu.target.name, error.failure)
        except (torch.OutOfMemoryError, fallback.CannotCheckNow) as error:
            if fallback.is_strict() or hindrance or isinstance(route.precision, Scheme):
                raise
            hindrance = "ran out of GPU memory" if isinstance(error, torch.OutOfMemoryError) else str(error)
        route = route.again(bool(hindrance))
    if failures:
        fallback.warn_of(failures)
    if hindrance:
        fallback.warn_once(f"{hindrance}, and takes a slower route at the same precision where it does")
    return route, result
