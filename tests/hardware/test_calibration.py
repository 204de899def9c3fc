"""The file of a card's measured rates, and the routes that follow from it."""

import json
import warnings

import pytest
import torch

from dotwise.hardware import TARGETS, calibration, devices, find_target, toolchain
from dotwise.hardware.rates import of_card
from dotwise.ops.gemm.lookup import find_route_on
from dotwise.tools.calibrate.saving import save
from tests.machines import forget, nvidia

CARD, FIRST, SECOND = nvidia(8, 9), torch.device("cuda:0"), torch.device("cuda:1")
FAST, SLOW = (of_card(2, 10, fp16, 0.1, CARD.multi_processor_count, "recorded") for fp16 in (20, 4))
VERSION_1 = """{
  "version": 1,
  "card": "NVIDIA card",
  "fp32_tflops": 2.0,
  "tf32_tflops": 10.0,
  "fp16_tflops": 20.0,
  "memory_tb_per_s": 0.1
}
"""


@pytest.fixture
def path(machine, monkeypatch, tmp_path):
    """Of the file for a machine's two like cards, on which splitting is not known to pay."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    machine(cuda=[CARD, CARD])
    calibration.folder().mkdir()
    return calibration.path_for(CARD.name, CARD.multi_processor_count)


def scheme_of_a_square():
    square = torch.empty(4096, 4096, device="meta")
    return find_route_on(square, square, "highest", devices.describe_gpu(FIRST)).scheme


@pytest.mark.parametrize(("rates", "gains"), [(FAST, True), (SLOW, False)])
def test_saved_rates_decide_the_routes_of_the_next_process(path, rates, gains):
    assert scheme_of_a_square() is None
    save(CARD.name, rates)
    assert scheme_of_a_square() is None
    forget()
    assert devices.describe_gpu(FIRST).target.rates == (rates if gains else None)
    assert bool(scheme_of_a_square()) == gains
    assert list(path.parent.iterdir()) == [path]


def test_saving_writes_version_1(path):
    assert save(CARD.name, FAST).path.read_text() == VERSION_1


@pytest.mark.parametrize("text", [VERSION_1, "\ufeff" + VERSION_1.replace("\n", "\r\n").replace("  ", "\t")])
def test_version_1_opens_however_an_editor_has_saved_it(path, text):
    path.write_bytes(text.encode())
    assert devices.describe_gpu(FIRST).target.rates == FAST


def test_another_card_or_triton_does_not_read_it(path, monkeypatch):
    path.write_text(VERSION_1)
    assert calibration.load("NVIDIA other", CARD.multi_processor_count) is None
    assert calibration.load(CARD.name, CARD.multi_processor_count + 1) is None
    monkeypatch.setattr(toolchain, "table_version", lambda: (9, 9))
    assert devices.describe_gpu(FIRST).target.rates is None


def changed(**fields):
    return json.dumps(json.loads(VERSION_1) | fields).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VERSION_1[:40].encode(), "line 3"),
        (b"", "Expecting value"),
        (b"\x80\x81\x82\x83", "decode"),
        (b"[1]", "version is None"),
        (changed(version=2), "version is 2"),
        (changed(fp16_tflops=None), "fp16_tflops is None"),
        (changed(fp32_tflops=0), "fp32_tflops is 0"),
        (changed(tf32_tflops="9"), "tf32_tflops is '9'"),
        (changed(memory_tb_per_s=float("nan")), "memory_tb_per_s is nan"),
        (changed(fp16_tflops=10**400), "fp16_tflops is 1000"),
        (changed(fp32_tflops=1e-300), "fp32_tflops is 1e-300"),
        pytest.param(b"[" * 10**5, "recursion", id="nested"),
        (None, "directory"),
    ],
)
def test_a_faulty_file_gets_one_warning_that_names_it_and_the_built_in_rates(path, content, cause):
    path.mkdir() if content is None else path.write_bytes(content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [devices.describe_gpu(x).target for x in (FIRST, SECOND)] == [TARGETS["sm_89"]] * 2
    (warning,) = caught
    assert str(path) in str(warning.message)
    assert cause in str(warning.message)
    assert path.exists()


def test_an_h100_pcie_is_credited_with_no_more_than_its_2_terabytes():
    assert find_target("sm_90", "NVIDIA H100 PCIe").rates.memory * 114 <= 2e12
    assert find_target("sm_90", "NVIDIA H100 80GB HBM3") is TARGETS["sm_90"]
    assert find_target("sm_80", "NVIDIA A100-PCIE-40GB") is TARGETS["sm_80"]
