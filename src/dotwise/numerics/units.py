"""How each known matrix unit adds. The hardware table says which GPU has which."""

from dataclasses import dataclass, replace
from typing import Literal

from dotwise.numerics.schemes import BF16, FP16, TF32, Format, Scheme

Evidence = Literal["recorded", "published", "unknown"]
"""Seen on the hardware, taken from a paper or data sheet, or a cautious stand-in."""


@dataclass(frozen=True)
class Unit:
    """A tensor core. One step adds several exact products to the accumulator, as in docs/hardware.md."""

    width: int
    """Products of 16-bit values in one step. Those of 32-bit values are half as many."""
    fraction_bits: int
    """Bits that an addend keeps below the step's largest exponent. A pairwise unit does no worse."""
    evidence: Evidence
    formats: tuple[Format, ...] = (FP16, BF16, TF32)
    """The formats that it multiplies within the error model, and that Triton offers on it."""
    adding: Literal["truncating", "flooring", "pairwise"] = "truncating"
    groups: int = 1
    """Into how many sums a step's products fall, which join the accumulator one after another."""
    reach: int = 0
    """For a truncating unit, how far a step's largest exponent may lie under the least of normal results."""
    sum_bits: int = 0
    """For a flooring unit, the fraction bits that the products' sum keeps when it meets the accumulator."""

    def step(self, format: Format) -> int:
        """Products in one step."""
        return self.width * 2 // format.itemsize

    def block_depth(self, scheme: Scheme) -> int:
        """Values of K in a kernel's block: as many as the scheme's main product may stay in the unit for."""
        return (scheme.steps or 4) * self.step(scheme.format)


# From Khattak and Mikaitis, arXiv 2512.07004.
VOLTA = Unit(4, 23, "recorded", (FP16,), reach=5)
AMPERE = Unit(8, 24, "recorded", reach=6)
HOPPER = Unit(16, 25, "recorded", reach=7)

# From MMA-Sim, arXiv 2511.10909. The first flushes subnormals, which float16 pieces depend on.
CDNA2 = Unit(8, 24, "published", (BF16,), "pairwise", groups=2)
CDNA3 = Unit(8, 24, "published", adding="flooring", sum_bits=31)

CAUTIOUS = replace(AMPERE, evidence="unknown")
"""Stands in for a unit that nobody has described."""
CDNA4 = replace(CAUTIOUS, formats=(FP16, BF16))

REACHED = (AMPERE, HOPPER, CDNA2, CDNA3, CAUTIOUS, CDNA4)
"""Those that Triton's kernels reach. A bound that names no unit holds on all of them."""
IDLE = (VOLTA,)
"""Those that only the vendor's libraries use."""
