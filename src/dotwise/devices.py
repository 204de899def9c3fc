"""What a user's `device` argument names, and which card is behind it."""

from functools import cache, lru_cache
from typing import NamedTuple, get_args

import torch

from dotwise.hardware import TARGETS, Gpu, Target, find_target, is_target_name

Device = torch.device | str | int | None
"""What `torch.device` takes, a target's name, or None for the current accelerator."""

_KINDS = get_args(Device)


class Place(NamedTuple):
    type: str
    """As PyTorch names it, so "cuda" for ROCm too."""
    number: int | None = None
    """None for the current device."""
    target: Target | None = None
    """Present if a target was named, and no device."""


def locate(device: Device) -> Place:
    if not isinstance(device, _KINDS):
        raise TypeError(_unknown(device))
    return _locate(device)


@lru_cache(maxsize=256, typed=True)
def _locate(device: Device) -> Place:
    if device is None or isinstance(device, int):
        present = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"
        return Place(present, device)
    if isinstance(device, str) and is_target_name(device):
        return Place("cuda" if device.startswith(("sm_", "gfx")) else "xpu", target=find_target(device))
    try:
        found = torch.device(device)
    except RuntimeError:
        raise ValueError(_unknown(device)) from None
    return Place(found.type, found.index)


def _unknown(device: object) -> str:
    return (
        f"unknown device {device!r}; use a torch.device, a name such as 'cuda:1' or 'cpu', "
        f"or a target ({', '.join(TARGETS)})"
    )


def target_at(place: Place) -> Target | None:
    """None for a CPU, and for a device that this machine does not have."""
    type, number, named = place
    if named is not None:
        return named
    if number is None:
        number = getattr(torch, type).current_device() if _mixed(type) else 0
    return _target(type, number)


@cache
def count(type: str) -> int:
    """How many GPUs of that type there are."""
    if type not in ("cuda", "xpu"):
        return 0
    module = getattr(torch, type)
    return module.device_count() if module.is_available() else 0


@cache
def _mixed(type: str) -> bool:
    """Whether it matters which device is the current one, which takes longer to ask than all the rest."""
    return any(_target(type, number) != _target(type, 0) for number in range(count(type)))


@cache
def _target(type: str, index: int) -> Target | None:
    if not 0 <= index < count(type):
        return None
    if type == "cuda":
        return describe_gpu(torch.device(type, index)).target
    card = torch.xpu.get_device_properties(index)
    if not card.has_subgroup_matrix_multiply_accumulate:
        return find_target("xpu")
    return TARGETS["dg2" if 8 in getattr(card, "sub_group_sizes", ()) else "pvc"]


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
