"""The meaning of a user's `device` argument, and the card behind it.

The `imitation` is the GPU that Triton's interpreter stands in for.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import torch

from dotwise.hardware import TARGETS, Gpu, Target, calibration, find_target, is_target_name, toolchain
from dotwise.hardware.table import check_predictable
from dotwise.numerics.schemes import FP16X3
from dotwise.numerics.units import Unit

Device = torch.device | str | int | None
"""A device is what `torch.device` takes, a target's name, or None for the current accelerator."""


@dataclass(frozen=True, eq=False)
class Place:
    """A device argument once it has been parsed: a kind of device with an index, or a named architecture."""

    type: str
    """PyTorch's name for the kind of device, which is "cuda" for ROCm too."""
    number: int | None = None
    """The device's index, or None for the current device."""
    named: Target | None = None
    """The target, if the user named one in place of a device."""

    @cached_property
    def moves(self) -> bool:
        """Return whether the answer depends on the current device, which is slow to ask for."""
        if self.named is not None or self.number is not None:
            return False
        return any(_target(self.type, each) != _target(self.type, 0) for each in range(count(self.type)))

    @cached_property
    def _fixed(self) -> Target | None:
        return self.named or _target(self.type, self.number or 0)

    def target(self) -> Target | None:
        """Return the architecture, or None for a CPU and for a device that this machine does not have."""
        return _target(self.type, getattr(torch, self.type).current_device()) if self.moves else self._fixed


def locate(device: Device) -> Place:
    """Parse a user's device argument. Under an imitated GPU, every device stands for that one."""
    try:
        return _locate(device)
    except TypeError:
        raise TypeError(_unknown(device)) from None


def forget_places() -> None:
    """Empty the cache of parsed devices, as is needed when the imitated GPU changes."""
    _locate.cache_clear()


@lru_cache(maxsize=256, typed=True)
def _locate(device: Device) -> Place:
    place = _read(device)
    return _read(toolchain.imitation.target.name) if toolchain.imitation.named and not place.named else place


def _read(device: Device) -> Place:
    """Parse a device, an index or a target's name. None and an index mean this machine's kind of GPU."""
    if device is None or isinstance(device, int):
        present = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"
        return Place(present, device)
    if isinstance(device, str) and is_target_name(device):
        return Place("cuda" if device.startswith(("sm_", "gfx")) else "xpu", named=find_target(device))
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


@cache
def count(type: str) -> int:
    """Return how many GPUs of that type there are."""
    if type not in ("cuda", "xpu"):
        return 0
    module = getattr(torch, type)
    return module.device_count() if module.is_available() else 0


def has_any_gpu() -> bool:
    return bool(count("cuda") or count("xpu"))


@cache
def _target(type: str, index: int) -> Target | None:
    """Return the architecture of one of this machine's GPUs, or None if there is no such GPU."""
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
    """Return the card behind a CUDA or ROCm device, with its measured rates if it has any."""
    card = torch.cuda.get_device_properties(device)
    name = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    target, sms = find_target(name, card.name), card.multi_processor_count
    if target.runs(FP16X3) and (measured := calibration.load(card.name, sms)):
        target = replace(target, rates=measured.rates if measured.pays else None)
    return Gpu(target, sms)


def usual_card(name: str) -> Gpu:
    """Return the card whose rates the table gives for that target."""
    rates = TARGETS[name].rates
    assert rates is not None
    return Gpu(TARGETS[name], rates.sms)


def predicted_card(name: object) -> Gpu:
    """Return the card for a user's `target`, or raise if no gain can be predicted for it."""
    return usual_card(check_predictable(name))


def matrix_unit(device: torch.device) -> Unit | None:
    """Return the model of a CUDA or ROCm device's tensor cores, if it is known."""
    return describe_gpu(device).target.unit if device.type == "cuda" else None


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return torch.xpu.get_device_properties(device).has_fp64
    return device.type in ("cpu", "cuda")
