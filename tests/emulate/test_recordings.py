"""The emulator against what GPUs were seen to give."""

import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

from dotwise import emulate
from dotwise.emulate.targets import MODELLED_TARGETS
from tests.support import assert_same_bits

pytestmark = pytest.mark.oldest_triton

VECTORS = Path(os.environ.get("DOTWISE_TEST_VECTORS", ""))
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32}
SETS = [
    ("sm_70", "fp16"),
    *((name, type) for name in ("sm_80", "sm_89", "sm_90", "sm_100") for type in DTYPES),
]


@pytest.mark.skipif(not VECTORS.is_file(), reason="DOTWISE_TEST_VECTORS names no file")
@pytest.mark.parametrize(("target", "type"), SETS)
def test_every_vector_that_khattak_and_mikaitis_recorded(target, type):
    with np.load(VECTORS) as file:
        a, b, c, d = (torch.from_numpy(file[f"{target}.{type}.{name}"]) for name in "abcd")
    a, b = a[:, None].to(DTYPES[type]), b[:, :, None].to(DTYPES[type])
    assert len(d) == 1000
    assert_same_bits(emulate.matmul(a, b, c[:, None, None], target=target, precision="tf32").flatten(), d)


@pytest.fixture
def script(kernels):
    return import_module("scripts.record_dot")


@pytest.fixture(scope="module")
def h100():
    with np.load(Path(__file__).with_name("h100.npz")) as file:
        return dict(file)


def test_every_bit_that_an_h100_gave_on_awkward_values(script, h100):
    assert script.report(h100, "sm_90")


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx90a"])
def test_the_recording_tells_other_units_apart(script, h100, target):
    assert script.differences(h100, "bf16", target).any()


@pytest.mark.parametrize(
    "change", [{"reach": 6}, {"reach": 8}, {"fraction_bits": 26}, {"width": 32}], ids=str
)
def test_the_recording_pins_each_figure_of_hoppers_model(script, h100, monkeypatch, change):
    hopper = MODELLED_TARGETS["sm_90"]
    monkeypatch.setitem(MODELLED_TARGETS, "sm_90", replace(hopper, unit=replace(hopper.unit, **change)))
    assert any(script.differences(h100, mode, "sm_90").any() for mode in script.MODES)


def test_the_recording_holds_each_kind_of_result(h100):
    size = np.abs(h100["tf32"])
    for kind in (np.isnan(size), np.isinf(size), size == np.finfo(np.float32).max, size == 0):
        assert kind.any()
    assert ((size > 0) & (size < 2.0**-126)).any()
    assert np.signbit(h100["ieee"][h100["ieee"] == 0]).any()


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "gfx90a", "sm_70"])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_kernels_in_the_interpreter_give_the_emulators_bits(script, h100, emulating, target):
    emulating(target)
    for mode in script.MODES:
        seen = np.stack([script.run(h100, mode, 64, "cpu")] * 2, -1)
        assert not script.differences(h100 | {mode: seen}, mode, target).any(), mode


@pytest.mark.gpu
def test_the_script_finds_this_gpu_as_modelled(script, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["record_dot.py", "--save", str(tmp_path / "seen.npz")])
    with pytest.raises(SystemExit) as stop:
        script.main()
    assert not stop.value.code
    assert set(np.load(tmp_path / "seen.npz")) >= set(script.MODES)
