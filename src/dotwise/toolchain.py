"""Which Triton is installed, and whether it interprets."""

import os
from functools import cache
from importlib import import_module

from dotwise.hardware import NEWEST_TRITON, OLDEST_TRITON, Version


def triton_version() -> Version | None:
    try:
        major, minor = import_module("triton").__version__.split(".")[:2]
    except ImportError:
        return None
    return int(major), int(minor)


@cache
def table_version() -> Version:
    """The version for which to read the hardware table: that of a usable Triton, or else the newest."""
    version = triton_version()
    return version if version and version >= OLDEST_TRITON else NEWEST_TRITON


@cache
def triton_shortfall() -> str | None:
    """Why the kernels cannot be built here, or None if they can."""
    needed = "the kernels need Triton {}.{} or newer".format(*OLDEST_TRITON)
    if (version := triton_version()) is None:
        return f"{needed}, and none is installed"
    return None if version >= OLDEST_TRITON else f"{needed}, not {import_module('triton').__version__}"


def interpreting() -> bool:
    """Whether Triton's interpreter is switched on."""
    if "TRITON_INTERPRET" not in os.environ or triton_shortfall():
        return False
    return import_module("triton").knobs.runtime.interpret
