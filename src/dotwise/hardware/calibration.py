"""The file in which `dotwise calibrate` keeps a card's rates, one for each card and version of Triton."""

import json
import os
import re
import reprlib
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from dotwise.hardware import Rates, toolchain
from dotwise.hardware.rates import of_card

VERSION = 1
FIELDS = {"fp32": "fp32_tflops", "tf32": "tf32_tflops", "fp16": "fp16_tflops", "memory": "memory_tb_per_s"}
"""The file's name for each rate. Its figures are those of the whole card."""
LEAST_FIGURE, MOST_FIGURE = 1e-3, 1e6
"""The range of rates that a file may hold. A rate far outside it would overflow the cost estimates."""
PAYING = 4.0
"""The least speed-up of 16-bit products over float32 at which three of them and their split can gain."""


class Calibration(NamedTuple):
    """A card's measured rates, and the file that they were read from."""

    path: Path
    rates: Rates

    @property
    def pays(self) -> bool:
        """Whether the card's 16-bit products are fast enough for splitting to gain."""
        return self.rates.fp16 >= PAYING * self.rates.fp32


def folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "dotwise")


def path_for(card: str, sms: int) -> Path:
    """Return the file of a card's rates. Its name holds the number of SMs, since a MIG slice has fewer."""
    version = "{}.{}".format(*toolchain.table_version())
    return folder() / f"{re.sub(r'[^A-Za-z0-9]+', '-', card)}-{sms}-triton-{version}.json"


def figures(rates: Rates) -> dict[str, float]:
    """Return the whole card's rates to three digits, by the names that the file gives them."""
    return {name: float(f"{getattr(rates, x) * rates.sms / 1e12:.3g}") for x, name in FIELDS.items()}


def encode(card: str, rates: Rates) -> bytes:
    """Return the contents of a card's file."""
    return (json.dumps({"version": VERSION, "card": card, **figures(rates)}, indent=2) + "\n").encode()


@cache
def load(card: str, sms: int) -> Calibration | None:
    """Read a card's saved rates, once in a process, so that a call's route never changes.

    A faulty file gives None, with a warning.
    """
    # The version is read from Triton, which takes long to import.
    if not os.path.isdir(folder()):
        return None
    path = path_for(card, sms)
    try:
        return Calibration(path, _rates_in(json.loads(path.read_bytes()), sms))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        advice = "delete it, or run `dotwise calibrate` again"
        message = f"dotwise cannot use {path} ({error}), and takes its built-in rates; {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None


def _rates_in(stored: Any, sms: int) -> Rates:
    """Return the rates in a file's parsed JSON, or raise `ValueError` with what is wrong."""
    version = stored.get("version") if isinstance(stored, dict) else None
    if version != VERSION:
        raise ValueError(f"its version is {reprlib.repr(version)}, and this release reads {VERSION}")
    for name in FIELDS.values():
        if type(stored.get(name)) not in (int, float) or not LEAST_FIGURE <= stored[name] <= MOST_FIGURE:
            limits = f"from {LEAST_FIGURE:g} to {MOST_FIGURE:g}"
            raise ValueError(
                f"{name} is {reprlib.repr(stored.get(name))}, and must be a positive number {limits}"
            )
    return of_card(**{x: stored[name] for x, name in FIELDS.items()}, count=sms, evidence="recorded")
