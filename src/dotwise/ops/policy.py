"""The one routing policy: whether a pass of any operator runs on our kernels, and by which plan.

A level promises an error bound, and takes our kernels, with its `fast` scheme, only where they are faster. A
scheme fixes the arithmetic, and runs whenever it is named. Nothing is timed, so the same call always takes
the same route. An operator gives only its `Rules`, and the same choice gives a forecast: a call's route and
time on a GPU that need not be in this machine.

A forward pass that needs our backward pass must also win together with it. Kernels in Gluon come first, and
the portable ones count where those are absent or barred. A kernel is barred once it has failed, and `barring`
finds such kernels in a plan. A `Machine` is the device as a call finds it, with those failures.

Sizes are rounded up to five significant bits, or four for images, so that like shapes share one choice. The
limits that protect accuracy see exact sizes.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from math import inf
from typing import Any, ClassVar, Literal, NamedTuple

from dotwise.hardware import Gpu, devices
from dotwise.numerics.schemes import SCHEMES, Level, Scheme
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import Machine

MARGIN = 1.05
"""PyTorch's kernel must be estimated to take this many times as long as ours. It wins a close call."""

SIGNIFICANT_BITS = 5

OUT_OF_MEMORY = "the pieces did not fit in memory"
TOO_LARGE = "it is too large for the kernels"
INDEX_LIMIT = 2**31 - 2**16
"""The most that a kernel's 32-bit indices may count, with room for the end of a tile."""
TOO_SMALL = "PyTorch is done before our kernels would be launched"

Engine = Literal["torch", "triton", "reference"]
"""Who runs a call: PyTorch's kernel, ours, or the scheme spelt out in PyTorch operations."""


class Estimate(NamedTuple):
    """The seconds that a plan takes on the card, and on the host. The longer one bounds a loop of calls."""

    card: float
    host: float


@dataclass(frozen=True)
class Rules(ABC):
    """What an operator knows of one pass. Its sizes come from `round_size`, so like calls share a choice."""

    is_small: bool
    """Whether, by its exact sizes, a level leaves it to PyTorch without an estimate."""

    owner: ClassVar[str]
    """The start of a sentence on the operator's schemes, such as "convolutions have"."""
    schemes: ClassVar[Collection[str]] = SCHEMES
    why_small: ClassVar[str] = TOO_SMALL

    def limit(self) -> str | None:
        """Return why the kernels cannot take it at any precision, or None."""
        return None

    def why_level_declines(self, gpu: Gpu) -> str | None:
        """Return why a level must not use the kernels, though a named scheme may, or None."""
        return None

    @abstractmethod
    def plans(self, scheme: Scheme, gpu: Gpu, named: bool) -> Iterable[Any]:
        """List the candidates. Each has `kernels`, the names of all that it may launch."""

    def why_unusable(self, plan: Any, named: bool) -> str | None:
        """Return why that candidate cannot be used after all, or None."""
        return None

    def scheme_of(self, plan: Any, scheme: Scheme) -> Scheme:
        """Return the arithmetic of a candidate for a level's scheme, which may be more accurate."""
        return scheme

    @abstractmethod
    def time(self, plan: Any, gpu: Gpu) -> Estimate:
        """Estimate a candidate's seconds on that card, and on the host."""

    @abstractmethod
    def baseline_time(self, gpu: Gpu) -> float:
        """Return the seconds that a plan must beat: those of PyTorch's way to the same precision, at best."""

    def plain_time(self, gpu: Gpu) -> float:
        """Return the likely seconds of PyTorch's kernel without dotwise, for a forecast."""
        return self.baseline_time(gpu)

    def mode_time(self, gpu: Gpu, tf32: bool) -> float:
        """Return `plain_time` with PyTorch's flags for TF32 all on, or all off."""
        return self.plain_time(gpu)

    def tf32_library(self, declined: bool) -> str | None:
        """Return the library that would run the pass in TF32: without dotwise, or once it is `declined`."""
        return None

    def declined_time(self, gpu: Gpu) -> float:
        """Return the likely seconds of the pass if it gets no plan, for a forecast."""
        return self.plain_time(gpu)

    @property
    def backward(self) -> "Rules | None":
        """The rules of a backward pass that must run on our kernels if this pass does."""
        return None

    @property
    def falls_to_float64(self) -> bool:
        """Whether PyTorch could keep the precision only in float64. The kernels then win on any card."""
        return False


class Choice(NamedTuple):
    """The policy's answer for one pass. The engine "torch" means that it declines the pass."""

    rules: Rules
    engine: Engine
    reason: str
    scheme: Scheme | None = None
    plan: Any = None


def round_size(size: int, exact: int = 0, bits: int = SIGNIFICANT_BITS) -> int:
    """Round a size over `exact` up to the given number of significant bits."""
    if size <= exact or (spare := size.bit_length() - bits) <= 0:
        return size
    return -(-size >> spare) << spare


@cache_routes
def choose(rules: Rules, precision: Level | Scheme, machine: Machine, may_decline: bool = True) -> Choice:
    """Choose a pass's plan. Unless it `may_decline`, a level takes our kernels at any size and speed."""
    if isinstance(precision, Scheme):
        return _for_scheme(rules, precision, machine)
    if why := _refusal(rules, precision.fast, machine, may_decline):
        return Choice(rules, "torch", why)
    plan, why = _race(rules, precision.fast, machine, may_decline)
    if plan is None:
        return Choice(rules, "torch", why)
    return Choice(rules, "triton", why, rules.scheme_of(plan, precision.fast), plan)


def rank(rules: Rules, scheme: Scheme, machine: Machine, named: bool = False) -> list[Any]:
    """List the candidates, the fastest first. The portable ones count only if the best in Gluon is barred."""
    assert machine.gpu is not None
    portable, timed = replace(machine.gpu, target=machine.gpu.target.without_gluon()), with_rates(machine.gpu)

    def seconds(plan: Any) -> tuple[float, float]:
        return max(found := rules.time(plan, timed)), found.card

    plans = sorted(rules.plans(scheme, machine.gpu if machine.gluon else portable, named), key=seconds)
    if machine.failures and plans and machine.barring(plans[0].kernels):
        others = (each for each in rules.plans(scheme, portable, named) if each not in plans)
        plans = [plans[0], *sorted([*plans[1:], *others], key=seconds)]
    return plans


def with_rates(gpu: Gpu) -> Gpu:
    """Give a card without rates those of an H100, which are good enough to rank its plans."""
    if gpu.target.rates:
        return gpu
    return replace(gpu, target=replace(gpu.target, rates=devices.usual_card("sm_90").rates))


def too_coarse(setting: str, level: Level) -> str:
    """Return what a reason adds if PyTorch's kernel would not keep the level's promise."""
    return f"; PyTorch is set to {setting!r}, which is too coarse for {level.name!r}"


def _for_scheme(rules: Rules, scheme: Scheme, machine: Machine) -> Choice:
    """Choose the route of a named scheme, which runs whether or not it is faster than PyTorch."""
    if scheme.name not in rules.schemes:
        why = f"{rules.owner} the schemes {' and '.join(rules.schemes)}, and not {scheme.name!r}"
        return Choice(rules, "torch", why)
    if limit := rules.limit():
        return Choice(rules, "torch", limit)
    machine.check_runs(scheme)
    if machine.gpu is None:
        return Choice(rules, "reference", f"the scheme was named, and {machine.why_no_kernels}", scheme)
    plan, flaw, barred = _best(rules, scheme, machine, named=True)
    if plan is not None:
        return Choice(rules, "triton", f"the scheme was named{barred}", scheme, plan)
    if flaw is None:
        raise RuntimeError(f"scheme {scheme.name!r} has no kernel that works on {machine.name}{barred}")
    return Choice(rules, "torch", flaw)


def _refusal(rules: Rules, scheme: Scheme, machine: Machine, may_decline: bool) -> str | None:
    """Return why a level leaves this call to PyTorch whatever the estimates say, or None."""
    if (gpu := machine.gpu) is None:
        return machine.why_no_kernels
    if machine.short_of_memory:
        return OUT_OF_MEMORY
    if not (gpu.target.rates or (rules.falls_to_float64 and gpu.target.runs(scheme))):
        return f"the hardware table does not say that splitting pays on this {gpu.target.name} card"
    return (
        rules.limit()
        or rules.why_level_declines(gpu)
        or (rules.why_small if rules.is_small and may_decline else None)
    )


def _race(rules: Rules, scheme: Scheme, machine: Machine, may_decline: bool) -> tuple[Any, str]:
    """Return the fastest plan that works, or None if it does not beat PyTorch, and the reason either way."""
    assert machine.gpu is not None
    plans, ours, theirs, gpu = [], [], [], with_rates(machine.gpu)
    for each in filter(None, (rules, rules.backward if may_decline else None)):
        plan, flaw, barred = _best(each, scheme, machine, named=False)
        if plan is None:
            return None, flaw or f"no kernel of {scheme.name} works{barred}"
        plans.append(plan)
        ours.append(max(each.time(plan, gpu)))
        theirs.append(each.baseline_time(gpu) if may_decline else inf)
    if not machine.gpu.target.rates:
        return plans[0], f"PyTorch's way to this precision is slow{barred}"
    why = f"{rules.scheme_of(plans[0], scheme).name} is estimated at {ours[0] * 1e6:.0f} us"
    why += f" and PyTorch at {theirs[0] * 1e6:.0f} us" * may_decline
    why += f", and backward at {ours[-1] * 1e6:.0f} and {theirs[-1] * 1e6:.0f}" * (len(plans) > 1)
    wins = MARGIN * ours[0] < theirs[0] and MARGIN * sum(ours) < sum(theirs)
    return plans[0] if wins else None, why + barred


def _best(rules: Rules, scheme: Scheme, machine: Machine, named: bool) -> tuple[Any, str | None, str]:
    """Return the fastest plan that works or None, the last flaw met, and a note on any barred plan."""
    flaw, barred = None, ""
    for plan in rank(rules, scheme, machine, named):
        if machine.failures and (failure := machine.barring(plan.kernels)):
            barred = barred or f"; {failure}"
        elif not (flaw := rules.why_unusable(plan, named)):
            return plan, None, barred
    return None, flaw, barred
