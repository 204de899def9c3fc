"""Facts about the installed Triton: its version, whether it interprets, and as which GPU."""

import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from dotwise.hardware import NEWEST_TRITON, OLDEST_TRITON, TARGETS, Target, Version


class Imitation(NamedTuple):
    """The GPU that Triton's interpreter stands in for."""

    target: Target
    named: bool = False
    """Whether the user chose it. Every device then answers as that target."""
    emulated: bool = False
    """Whether the emulator computes its dots. Otherwise they round their operands, and NumPy sums."""


imitation = Imitation(TARGETS["sm_90"])


def triton_version() -> Version | None:
    """Return Triton's major and minor version, or None if it is not installed."""
    try:
        major, minor = import_module("triton").__version__.split(".")[:2]
    except ImportError:
        return None
    return int(major), int(minor)


@cache
def table_version() -> Version:
    """Return the version for which to read the hardware table: that of a usable Triton, or else the
    newest."""
    version = triton_version()
    return version if version and version >= OLDEST_TRITON else NEWEST_TRITON


@cache
def triton_shortfall() -> str | None:
    """Return why the kernels cannot be built here, or None if they can."""
    needed = "the kernels need Triton {}.{} or newer".format(*OLDEST_TRITON)
    if (version := triton_version()) is None:
        return f"{needed}, and none is installed"
    return None if version >= OLDEST_TRITON else f"{needed}, not {import_module('triton').__version__}"


def gpu_target(name: str) -> Any:
    """Return Triton's own record of an architecture."""
    record = import_module("triton.backends.compiler").GPUTarget
    if name.startswith("sm_"):
        return record("cuda", int(name.removeprefix("sm_")), 32)
    if name.startswith("gfx"):
        return record("hip", name, 64 if name.startswith("gfx9") else 32)
    return record("xpu", name, 32)


def has_own_assembler(name: str) -> bool:
    """Return whether Triton's own ptxas serves that architecture. Inductor puts PyTorch's in its place."""
    if not name.startswith("sm_"):
        return True
    compiler = import_module("triton.backends.nvidia.compiler")
    return Path(compiler.get_ptxas(gpu_target(name).arch).path).parent == Path(
        compiler.__file__ or ""
    ).with_name("bin")


def interpreting() -> bool:
    """Whether Triton's interpreter is switched on."""
    if "TRITON_INTERPRET" not in os.environ or triton_shortfall():
        return False
    return import_module("triton").knobs.runtime.interpret


def interpreter_shortfall() -> str | None:
    """Return why the interpreter cannot run kernels although TRITON_INTERPRET is set, or None if it can."""
    if shortfall := triton_shortfall():
        return shortfall
    if isinstance(import_module("triton.language").cdiv, import_module("triton").JITFunction):
        return "Triton was imported before its interpreter was switched on; set TRITON_INTERPRET=1 yourself"
    numpy = import_module("numpy")
    # It takes the bound of a loop from an array with one dimension, which NumPy 2.4 refuses.
    if table_version() < (3, 7) and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0.dev0":
        return (
            f"the interpreter of Triton 3.6 cannot run a loop under NumPy {numpy.__version__}; "
            "pip install 'numpy<2.4', or use Triton 3.7 or newer"
        )
    return None
