"""What PyTorch is set to, and what a device is. Nothing here writes a flag."""

import os
from functools import cache
from importlib import import_module

import torch

from dotwise.hardware import Gpu, find_target

MIN_TRITON = (3, 6)

_HAS_FP32_PRECISION = hasattr(torch._C, "_get_fp32_precision_getter")


def torch_setting(device_type: str) -> str:
    """How PyTorch would multiply float32 matrices there: "ieee", "tf32", "bf16" or a value of its future."""
    if device_type == "xpu":
        return "tf32" if getattr(torch.backends.mkldnn, "allow_tf32", None) else "ieee"
    if device_type not in ("cuda", "cpu"):
        return "ieee"
    if _HAS_FP32_PRECISION:
        # `torch.backends.cuda.matmul.fp32_precision` without its wrappers, which every call would pay for.
        # The older getters raise once a program has used that interface.
        setting = torch._C._get_fp32_precision_getter("cuda" if device_type == "cuda" else "mkldnn", "matmul")
        return "ieee" if setting == "none" else setting
    if device_type == "cuda":
        return "tf32" if torch.backends.cuda.matmul.allow_tf32 else "ieee"
    return "bf16" if torch.get_float32_matmul_precision() == "medium" else "ieee"


@cache
def describe_gpu(device: torch.device) -> Gpu:
    """The card behind a CUDA or ROCm device."""
    card = torch.cuda.get_device_properties(device)
    name = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Gpu(find_target(name, card.name), card.multi_processor_count)


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return torch.xpu.get_device_properties(device).has_fp64
    return device.type in ("cpu", "cuda")


@cache
def triton_shortfall() -> str | None:
    """Why the kernels cannot be built here, or None if they can."""
    needed = "the kernels need Triton {}.{} or newer".format(*MIN_TRITON)
    try:
        version = import_module("triton").__version__
    except ImportError:
        return f"{needed}, and none is installed"
    return None if tuple(map(int, version.split(".")[:2])) >= MIN_TRITON else f"{needed}, not {version}"


def interpreting() -> bool:
    """Whether Triton's interpreter is switched on."""
    if "TRITON_INTERPRET" not in os.environ or triton_shortfall():
        return False
    return import_module("triton").knobs.runtime.interpret
