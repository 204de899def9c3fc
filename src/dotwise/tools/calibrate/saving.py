"""Save the rates that `dotwise calibrate` has measured on a card, where later programs look for them."""

from dotwise.hardware import Rates, calibration
from dotwise.tools.files import replace_file


def save(card: str, rates: Rates) -> calibration.Calibration:
    """Write the card's file in one step, so that a program that starts meanwhile finds the old or the new."""
    path = calibration.path_for(card, rates.sms)
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, calibration.encode(card, rates))
    return calibration.Calibration(path, rates)
