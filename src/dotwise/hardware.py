"""The one table of GPU targets: how their matrix units add, and where splitting pays."""

from dataclasses import dataclass, replace
from typing import Literal

from dotwise.schemes import BF16, FP16, TF32, Format, Scheme

Evidence = Literal["recorded", "published", "unknown"]
"""Seen on the hardware, taken from a paper or data sheet, or a cautious stand-in."""


@dataclass(frozen=True)
class Unit:
    """A matrix unit. One step adds several exact products to the accumulator, cutting each addend."""

    width: int
    """Products of 16-bit values in one step. Those of 32-bit values are half as many."""
    fraction_bits: int
    """Bits that an addend keeps below the step's largest exponent."""
    evidence: Evidence
    formats: tuple[Format, ...] = (FP16, BF16, TF32)
    """The formats that it multiplies within the error model, and that Triton offers on it."""

    def step(self, format: Format) -> int:
        """Products in one step."""
        return self.width * 2 // format.itemsize


@dataclass(frozen=True)
class Rates:
    """Sustained rates of one multiprocessor, in FLOP/s and bytes/s."""

    fp32: float
    tf32: float
    fp16: float
    memory: float
    evidence: Evidence


def _rates(fp32: float, tf32: float, fp16: float, memory: float, count: int, evidence: Evidence) -> Rates:
    """From the TFLOP/s and TB/s of a whole card with `count` multiprocessors."""
    each = 1e12 / count
    return Rates(fp32 * each, tf32 * each, fp16 * each, memory * each, evidence)


@dataclass(frozen=True)
class Target:
    """One GPU architecture."""

    name: str
    unit: Unit | None = None
    """None where Triton reaches no matrix unit, or nothing bounds that unit's error."""
    shared_memory: int = 64 * 1024
    """Bytes that one program may use."""
    descriptors: bool = False
    """Whether tiles load through tensor descriptors."""
    rates: Rates | None = None
    """Present only where splitting pays: a level takes the fast path nowhere else."""

    def runs(self, scheme: Scheme) -> bool:
        return not scheme.pieces or (self.unit is not None and scheme.format in self.unit.formats)


# NVIDIA's units: Khattak and Mikaitis, arXiv 2512.07004. AMD's: MMA-Sim, arXiv 2511.10909.
_AMPERE = Unit(8, 24, "recorded")
_HOPPER = Unit(16, 25, "recorded")
_CAUTIOUS = replace(_AMPERE, evidence="unknown")

TARGETS = {
    target.name: target
    for target in (
        # Published matrix rates are peaks, entered here at 60% and, for sm_100, 40%.
        Target("sm_80", _AMPERE, 163 * 1024, rates=_rates(19.5, 94, 187, 1.4, 108, "published")),
        Target("sm_86", _AMPERE, 99 * 1024),
        Target("sm_89", _AMPERE, 99 * 1024),
        Target("sm_90", _HOPPER, 227 * 1024, True, _rates(53, 420, 680, 2.8, 132, "recorded")),
        Target("sm_100", _HOPPER, 227 * 1024, True, _rates(75, 700, 900, 6.0, 148, "published")),
        Target("sm_120", _CAUTIOUS, 99 * 1024),
        # This unit flushes subnormals, which float16 pieces depend on.
        Target("gfx90a", Unit(8, 24, "published", (BF16,))),
        Target("gfx942", Unit(8, 24, "published")),
        Target("gfx950", replace(_CAUTIOUS, formats=(FP16, BF16)), 160 * 1024),
    )
}

# Cards whose matrix units are cut down to about three times their float32 rate.
_SLOW_CARDS = ("H20",)


def find_target(name: str, card: str = "") -> Target:
    """The entry for an architecture such as "sm_90". One that is not listed gets safe answers."""
    if name in TARGETS:
        slow = any(word in _SLOW_CARDS for word in card.replace("-", " ").split())
        return replace(TARGETS[name], rates=None) if slow else TARGETS[name]
    if name.startswith("sm_") and int(name.removeprefix("sm_")) >= 80:
        return replace(TARGETS["sm_120"], name=name)
    return Target(name)


@dataclass(frozen=True)
class Gpu:
    """One card."""

    target: Target
    processors: int
