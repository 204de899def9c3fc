"""Models of how each known tensor core adds. The hardware table says which GPU has which."""

from dataclasses import dataclass, replace
from typing import Literal

from dotwise.numerics.schemes import BF16, FP16, TF32, Format, Scheme

Evidence = Literal["recorded", "published", "unknown"]
"""How a model is known: from the hardware, from a paper or data sheet, or not at all."""


@dataclass(frozen=True)
class Unit:
    """A tensor core. One step adds several exact products to the accumulator."""

    width: int
    """The number of 16-bit products in one step. A step takes half as many 32-bit products."""
    fraction_bits: int
    """The bits that an addend keeps below the step's largest exponent. Adding in pairs does no worse."""
    evidence: Evidence
    formats: tuple[Format, ...] = (FP16, BF16, TF32)
    """The formats that it multiplies within the error model, and that Triton offers on it."""
    adding: Literal["truncating", "flooring", "pairwise"] = "truncating"
    groups: int = 1
    """The number of sums that a step's products fall into, which join the accumulator one after another."""
    reach: int = 0
    """The distance by which a step's largest exponent may lie under the least normal one, if it truncates."""
    sum_bits: int = 0
    """The fraction bits that the products' sum keeps when it meets the accumulator, if it floors."""

    def step(self, format: Format) -> int:
        """Return the number of products in one step."""
        return self.width * 2 // format.itemsize

    def block_depth(self, scheme: Scheme) -> int:
        """Return the values of K in a kernel's block: as many as the main product may sum in the tensor core.

        A scheme that sets no such limit gets four steps.
        """
        return (scheme.steps or 4) * self.step(scheme.format)


# From Khattak and Mikaitis, arXiv 2512.07004.
VOLTA = Unit(4, 23, "recorded", (FP16,), reach=5)
AMPERE = Unit(8, 24, "recorded", reach=6)
HOPPER = Unit(16, 25, "recorded", reach=7)

# From MMA-Sim, arXiv 2511.10909. The first flushes subnormals, which float16 pieces depend on.
CDNA2 = Unit(8, 24, "published", (BF16,), "pairwise", groups=2)
CDNA3 = Unit(8, 24, "published", adding="flooring", sum_bits=31)

CAUTIOUS = replace(AMPERE, evidence="unknown")
"""The model that stands in for a tensor core which nobody has described."""
CDNA4 = replace(CAUTIOUS, formats=(FP16, BF16))

TRITON_UNITS = (AMPERE, HOPPER, CDNA2, CDNA3, CAUTIOUS, CDNA4)
"""The tensor cores that Triton's kernels reach. A bound that names none holds on all of them."""
VENDOR_ONLY_UNITS = (VOLTA,)
"""The tensor cores that only the vendor's libraries use."""
