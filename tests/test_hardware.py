import pytest

from dotwise.hardware import find_target
from dotwise.schemes import SCHEMES


def runnable(name):
    return [scheme.name for scheme in SCHEMES.values() if find_target(name).runs(scheme)]


@pytest.mark.parametrize("name", ["sm_70", "sm_75", "gfx1100", "gfx9999"])
def test_a_target_without_a_known_unit_runs_only_ieee(name):
    assert runnable(name) == ["ieee"]


def test_a_unit_that_flushes_subnormals_runs_no_float16_scheme():
    assert runnable("gfx90a") == ["ieee", "bf16x3", "bf16x6"]


def test_a_newer_nvidia_gpu_runs_every_scheme_but_no_level_trusts_its_speed():
    assert runnable("sm_130") == list(SCHEMES)
    assert find_target("sm_130").rates is None


@pytest.mark.parametrize(
    ("card", "pays"),
    [("NVIDIA H100 PCIe", True), ("NVIDIA H200", True), ("NVIDIA H20", False), ("H20-3e", False)],
)
def test_a_card_with_cut_down_matrix_units_does_not_pay(card, pays):
    assert (find_target("sm_90", card).rates is not None) == pays
