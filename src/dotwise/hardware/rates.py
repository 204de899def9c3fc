"""The built-in rates of cards, for use where `dotwise calibrate` has not measured the one at hand.

A card's rates are its FLOP/s in float32, TF32 and float16 and its memory's bytes a second, each for one SM.
"""

from dotwise.hardware.facts import Rates
from dotwise.numerics.units import Evidence


def of_card(fp32: float, tf32: float, fp16: float, memory: float, count: int, evidence: Evidence) -> Rates:
    """Convert the TFLOP/s and TB/s of a whole card with `count` SMs to the rates of one SM."""
    each = 1e12 / count
    return Rates(fp32 * each, tf32 * each, fp16 * each, memory * each, evidence, count)


# Recorded rates are what `dotwise calibrate` has fitted. Published figures lean PyTorch's way: float32 is
# entered at its peak, memory at 90% of it or less, and the tensor cores at 60% or, for sm_100, 40%.
USUAL = {
    "sm_80": of_card(19.5, 94, 187, 1.4, 108, "published"),
    "sm_90": of_card(52.5, 387, 676, 3.0, 132, "recorded"),
    "sm_100": of_card(75, 700, 900, 6.0, 148, "published"),
}
"""The rates of each architecture on which splitting is known to pay."""

OTHERS = {
    ("sm_90", "PCIe"): of_card(51, 227, 454, 1.8, 114, "published"),
    # Its tensor cores are cut down to about three times its float32 rate.
    ("sm_90", "H20"): None,
}
"""The cards that differ from their architecture, by that and a word in the card's name."""


def find_rates(architecture: str, card: str = "") -> Rates | None:
    """Return the rates for an architecture and a card's name, or None where splitting is not known to pay."""
    keys = ((architecture, word) for word in card.replace("-", " ").split())
    return next((OTHERS[key] for key in keys if key in OTHERS), USUAL.get(architecture))
