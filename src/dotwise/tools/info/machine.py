"""This machine's devices, and the precision that each resolves to."""

from dataclasses import dataclass
from importlib import import_module

import torch

from dotwise import __version__
from dotwise.hardware import calibration, devices, toolchain
from dotwise.numerics.schemes import FP16X3
from dotwise.runtime import level, settings


@dataclass(frozen=True)
class DeviceReport:
    """One device's setting of precision, and the level and dot precision that follow from it."""

    device: str
    card: str | None
    target: str | None
    setting: str
    tf32_supported: bool
    level: str
    precision: str
    why: str
    rates: str | None
    """The rates by which a level is routed there, or None for a device that has no kernels."""

    def rows(self) -> dict[str, str]:
        return {
            **({"card": f"{self.card} ({self.target})"} if self.card else {}),
            "PyTorch's setting": self.setting,
            "has TF32": "yes" if self.tf32_supported else "no",
            "level": self.level,
            "dot precision": self.precision,
            "why": self.why,
            **({"rates": self.rates} if self.rates else {}),
        }


@dataclass(frozen=True)
class MachineReport:
    """The answer of a bare `dotwise info`. Its fields are the keys of the JSON."""

    versions: dict[str, str]
    note: str | None
    """The reason why `tl_dot` is not available, if it is not."""
    devices: list[DeviceReport]

    def sections(self) -> dict[str, dict[str, str]]:
        """Return the answer as text: each heading with its rows by name."""
        heading = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return {heading: {"note": self.note} if self.note else {}} | {
            d.device: d.rows() for d in self.devices
        }


def describe_machine() -> MachineReport:
    """Report the installed versions, each GPU, and the CPU."""
    versions = {"dotwise": __version__, "torch": str(torch.__version__)}
    if toolchain.triton_version():
        versions["triton"] = import_module("triton").__version__
    gpus = [f"{type}:{index}" for type in ("cuda", "xpu") for index in range(devices.count(type))]
    return MachineReport(versions, toolchain.triton_shortfall(), [*map(_describe, [*gpus, "cpu"])])


def _describe(device: str) -> DeviceReport:
    """Report one device, with the precision that its dots resolve to and the reason."""
    place = devices.locate(device)
    target, setting = place.target(), settings.torch_setting(place.type)
    precision = level.current_dot_precision(device)
    if target is None:
        why = "a CPU has no faster dot at less precision"
    elif setting != "tf32":
        why = "PyTorch does not allow TF32"
        if target.has_tf32:
            why += f"; if it did, this would be {settings.reduced_precision(target)}"
    elif not target.has_tf32:
        why = "PyTorch allows TF32, but this device has no faster dot at less precision"
    elif precision != "tf32":
        why = "PyTorch allows TF32, but Triton has none for this device"
    else:
        why = "PyTorch allows TF32, and this device has it"
    card = getattr(torch, place.type).get_device_properties(place.number).name if target else None
    name = target.name if target else None
    rates = _rates_in_force(device, card) if card and place.type == "cuda" else None
    has_tf32 = settings.is_tf32_supported(device)
    return DeviceReport(
        device, card, name, setting, has_tf32, level.current_level(device), precision, why, rates
    )


def _rates_in_force(device: str, card: str) -> str | None:
    """Return where a GPU's rates come from, in words, or None if it cannot run our kernels."""
    gpu = devices.describe_gpu(torch.device(device))
    if not gpu.target.runs(FP16X3):
        return None
    if measured := calibration.load(card, gpu.sms):
        verdict = "" if measured.pays else ", which found that splitting does not pay"
        return f"from `dotwise calibrate`{verdict}; to drop them, delete {measured.path}"
    if gpu.target.rates is None:
        return "none, so a level stays with PyTorch's kernel; `dotwise calibrate` finds out if it could gain"
    origin = "measured on an H100" if gpu.rates.evidence == "recorded" else "from a data sheet"
    return f"built in, {origin}; `dotwise calibrate` measures this card's"
