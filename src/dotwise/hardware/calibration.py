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
"""What the file calls each rate. Its figures are the whole card's."""
LEAST_FIGURE, MOST_FIGURE = 1e-3, 1e6
"""The range of rates that a file may hold. A rate far outside it would overflow the cost estimates."""
PAYING = 4.0
"""Three 16-bit products and their split gain nothing unless one is so many times as fast as float32."""


class Calibration(NamedTuple):
    path: Path
    rates: Rates

    @property
    def pays(self) -> bool:
        return self.rates.fp16 >= PAYING * self.rates.fp32


def folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "dotwise")


def path_for(card: str, sms: int) -> Path:
    """A part of a card, as MIG makes, has fewer processors."""
    version = "{}.{}".format(*toolchain.table_version())
    return folder() / f"{re.sub(r'[^A-Za-z0-9]+', '-', card)}-{sms}-triton-{version}.json"


def figures(rates: Rates) -> dict[str, float]:
    return {name: float(f"{getattr(rates, x) * rates.sms / 1e12:.3g}") for x, name in FIELDS.items()}


def encode(card: str, rates: Rates) -> bytes:
    """Return the contents of a card's file."""
    return (json.dumps({"version": VERSION, "card": card, **figures(rates)}, indent=2) + "\n").encode()


@cache
def load(card: str, sms: int) -> Calibration | None:
    """Once in a process, so that a call's route never changes. None, with a warning, for a faulty file."""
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
