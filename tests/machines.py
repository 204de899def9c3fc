"""Mocked machines, with cards as each vendor's PyTorch describes them."""

from types import SimpleNamespace

import torch

from dotwise.hardware import calibration, devices


def nvidia(major, minor):
    return SimpleNamespace(name="NVIDIA card", major=major, minor=minor, multi_processor_count=7)


def amd(architecture):
    """ROCm reports a compute capability too, which says nothing of TF32."""
    return SimpleNamespace(
        name="AMD card", gcnArchName=architecture, major=9, minor=0, multi_processor_count=7
    )


def intel(matrix_unit, lanes=16):
    return SimpleNamespace(
        name="Intel card", has_subgroup_matrix_multiply_accumulate=matrix_unit, sub_group_sizes=[lanes, 32]
    )


def forget():
    calibration.load.cache_clear()
    for remembered in vars(devices).values():
        if hasattr(remembered, "cache_clear"):
            remembered.cache_clear()


def install(monkeypatch, cuda=(), xpu=(), xpu_allows_tf32=None):
    """Returns an object whose `current` is the current device."""
    state = SimpleNamespace(current=0)
    for module, cards in ((torch.cuda, cuda), (torch.xpu, xpu)):
        monkeypatch.setattr(module, "is_available", lambda cards=cards: bool(cards))
        monkeypatch.setattr(module, "device_count", cards.__len__)
        monkeypatch.setattr(module, "current_device", lambda: state.current)
        monkeypatch.setattr(
            module,
            "get_device_properties",
            lambda device, cards=cards: cards[device if isinstance(device, int) else device.index],
        )
    monkeypatch.setattr(torch.version, "hip", "6.4" if cuda and hasattr(cuda[0], "gcnArchName") else None)
    if xpu:
        flags = SimpleNamespace(
            allow_tf32=xpu_allows_tf32, matmul=getattr(torch.backends.mkldnn, "matmul", None)
        )
        monkeypatch.setattr(torch.backends, "mkldnn", flags)
    forget()
    return state
