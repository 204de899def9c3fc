"""How fast cards are, where `dotwise calibrate` has not measured the one at hand."""

from dotwise.hardware.facts import Rates
from dotwise.numerics.units import Evidence


def of_card(fp32: float, tf32: float, fp16: float, memory: float, count: int, evidence: Evidence) -> Rates:
    """From the TFLOP/s and TB/s of a whole card with `count` multiprocessors."""
    each = 1e12 / count
    return Rates(fp32 * each, tf32 * each, fp16 * each, memory * each, evidence, count)


# Recorded rates are what `dotwise calibrate` has fitted. Published figures lean PyTorch's way: float32 is
# entered at its peak, memory at 90% of it or less, and the matrix unit at 60% or, for sm_100, 40%.
USUAL = {
    "sm_80": of_card(19.5, 94, 187, 1.4, 108, "published"),
    "sm_90": of_card(52.5, 387, 676, 3.0, 132, "recorded"),
    "sm_100": of_card(75, 700, 900, 6.0, 148, "published"),
}
"""By architecture. Splitting is not known to pay on any other."""

OTHERS = {
    ("sm_90", "PCIe"): of_card(51, 227, 454, 1.8, 114, "published"),
    # Its matrix units are cut down to about three times its float32 rate.
    ("sm_90", "H20"): None,
}
"""By architecture and a word in the card's name."""


def find_rates(architecture: str, card: str = "") -> Rates | None:
    keys = ((architecture, word) for word in card.replace("-", " ").split())
    return next((OTHERS[key] for key in keys if key in OTHERS), USUAL.get(architecture))
