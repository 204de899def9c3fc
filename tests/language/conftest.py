import pytest

from dotwise.hardware import TARGETS, toolchain

collect_ignore_glob = ["test_*.py"] if toolchain.triton_shortfall() else []


@pytest.fixture
def interpret_as(monkeypatch):
    """Makes the interpreter take the steps that `tl_dot` takes on a target."""
    if not toolchain.interpreting():
        pytest.skip("needs Triton's interpreter")
    return lambda name: monkeypatch.setattr(toolchain, "imitation", toolchain.Imitation(TARGETS[name]))


@pytest.fixture
def like_nvidia():
    from dotwise.hardware import devices
    from tests.support import DEVICE

    target = devices.locate(DEVICE).target()
    if target and not (target.name.startswith("sm_") and target.has_tf32):
        pytest.skip("needs NVIDIA's TF32, or the interpreter")
