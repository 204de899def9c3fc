"""Read PyTorch's settings, and turn them into a precision for a device. Nothing here writes a flag.

A level, such as "highest", is a promise of accuracy. Its `settings` are those of PyTorch's that keep it. The
`imitation` is the GPU that Triton's interpreter stands in for. `torch.compile` takes the result of a
`read_while_tracing` function as a constant. `WITHOUT_TF32` gives each TF32 scheme the cheapest bfloat16 one
that is as accurate.
"""

import os
from collections.abc import Callable, Hashable
from functools import cache

import torch

from dotwise.hardware import Target, toolchain
from dotwise.hardware.devices import Device, locate
from dotwise.numerics.schemes import LEVELS, SCHEMES, WITHOUT_TF32
from dotwise.runtime.compat import flags
from dotwise.runtime.compat.dynamo import read_while_tracing

_AS_ACCURATE = ("none", "bfx9")
"""The values of `fp32_precision` that count as "ieee": the default, and cuBLAS's nine bfloat16 products."""


def torch_setting(device_type: str) -> str:
    """Return PyTorch's flag for float32 matmuls on that type of device: "ieee", "tf32", "bf16" or a newer
    value."""
    if device_type == "xpu":
        return "tf32" if getattr(torch.backends.mkldnn, "allow_tf32", None) else "ieee"
    if device_type not in ("cuda", "cpu"):
        return "ieee"
    # The older getters raise once a program has used this interface.
    setting = flags.fp32_precision("cuda" if device_type == "cuda" else "mkldnn", "matmul")
    return "ieee" if setting in _AS_ACCURATE else setting


def cudnn_setting(device_type: str, precision: str | None, allowed: bool | None = None) -> str:
    """Return "tf32" if cuDNN's convolutions may use TF32, as by default, and otherwise or on ROCm "ieee".

    `allowed` stands for that flag in a call that brings its own, as a traced model's calls do.
    """
    if device_type != "cuda" or torch.version.hip:
        return "ieee"
    if allowed is None:
        allowed = flags.fp32_precision("cuda", "conv") == "tf32"
    return "tf32" if allowed and not (precision is None and _nvidia_override() == "0") else "ieee"


def recurrent_setting(device_type: str, precision: str | None) -> str:
    """Return "tf32" if cuDNN's recurrent layers may use TF32, as by default, and otherwise "ieee"."""
    return cudnn_setting(device_type, precision, flags.fp32_precision("cuda", "rnn") == "tf32")


def convolution_setting(device_type: str, precision: str | None) -> str:
    """Return the coarser of the settings that a convolution may meet: cuBLAS runs those that cuDNN leaves."""
    setting = cudnn_setting(device_type, precision)
    return setting if setting == "tf32" else setting_in_force(device_type, precision)


def must_be_highest(precision: str | None) -> bool:
    """Return whether PyTorch has switched TF32 off here, and so needs float32's accuracy.

    A scheme still holds.
    """
    return precision not in SCHEMES and flags.tf32_is_suspended()


def will_do(precision: str | None, setting: str) -> bool:
    """Return whether PyTorch's kernel keeps the precision's promise under that setting."""
    return precision is None or (precision in LEVELS and setting in LEVELS[precision].settings)


def setting_in_force(device_type: str, precision: str | None) -> str:
    """Return `torch_setting`, unless something switches TF32 on or off for this call behind the flag's back.

    NVIDIA's variable may have been set too late for cuBLAS. So it counts only where that makes a call more
    accurate: a 1 keeps a named precision from PyTorch's kernel, and a 0 makes None mean "highest".
    """
    setting = torch_setting(device_type)
    if device_type != "cuda" or (precision is None and setting != "tf32"):
        return setting
    override = _nvidia_override()
    if precision is not None and override == "1":
        return "tf32"
    off = (precision is None and override == "0") or (setting == "tf32" and flags.tf32_is_suspended())
    return "ieee" if off else setting


def flag_reader(device_type: str) -> Callable[[], Hashable]:
    """Return a quick function whose result changes whenever the settings for products on that device do."""
    read, is_suspended = flags.fp32_precision, flags.tf32_is_suspended
    if device_type == "cuda":
        return lambda: (read("cuda", "matmul"), is_suspended())
    return lambda: (
        torch_setting(device_type),
        is_suspended(),
        toolchain.interpreting() and toolchain.imitation,
    )


@cache
def _nvidia_override() -> str | None:
    return os.environ.get("NVIDIA_TF32_OVERRIDE")


@read_while_tracing
def torch_fp32_precision(device: Device = None) -> str:
    """Return what PyTorch is set to for float32 matmuls on that kind of device: "ieee", "tf32" or "bf16".

    It never raises. A setting or a device that it does not know is "ieee", which permits nothing coarser.
    """
    try:
        setting = torch_setting(locate(device).type)
    except (TypeError, ValueError):
        return "ieee"
    return setting if setting in ("tf32", "bf16") else "ieee"


@read_while_tracing
def is_tf32_supported(device: Device = None) -> bool:
    """Return whether PyTorch can use TF32 on that device, and False if there is no such device."""
    target = locate(device).target()
    return target is not None and target.has_tf32


@read_while_tracing
def has_fast_reduced_precision_fp32_dot(device: Device = None) -> bool:
    """Return whether a float32 dot is much faster on that device at less precision, and False if there is
    none."""
    return is_tf32_supported(device)


def reduced_precision(target: Target | None) -> str:
    """Return the precision of a dot where PyTorch allows TF32."""
    if target is None or not target.has_tf32:
        return "ieee"
    return "tf32" if "tf32" in target.precisions else WITHOUT_TF32["tf32"]
