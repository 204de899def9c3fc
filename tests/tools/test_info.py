import json

import pytest

from dotwise.cli import main
from dotwise.hardware import OLDEST_TRITON, TARGETS, toolchain
from tests.machines import amd, intel, nvidia
from tests.support import setting


@pytest.fixture
def info(capsys, machine, monkeypatch):
    """Runs the command, by default on a machine with no GPU, and returns its status, output and errors."""
    machine()
    monkeypatch.setattr(toolchain, "table_version", lambda: OLDEST_TRITON)

    def run(arguments=""):
        with pytest.raises(SystemExit) as exit:
            main(["info", *arguments.split()])
        return exit.value.code, *capsys.readouterr()

    return run


def as_json(info, arguments=""):
    status, output, _ = info(f"{arguments} --format json")
    assert status == 0
    return json.loads(output)


@pytest.mark.parametrize(
    ("cards", "level", "target", "precision", "why"),
    [
        (
            {"cuda": [nvidia(9, 0)]},
            "highest",
            "sm_90",
            "ieee",
            "does not allow TF32; if it did, this would be tf32",
        ),
        ({"cuda": [nvidia(9, 0)]}, "high", "sm_90", "tf32", "this device has it"),
        ({"cuda": [nvidia(7, 5)]}, "high", "sm_75", "ieee", "no faster dot"),
        ({"cuda": [amd("gfx950")]}, "high", "gfx950", "bf16x3", "Triton has none"),
        ({"xpu": [intel(True, 8)]}, "high", "dg2", "ieee", "does not allow TF32"),
    ],
)
def test_info_shows_each_device_with_its_precision_and_why(
    info, machine, cards, level, target, precision, why
):
    machine(**cards)
    with setting(level):
        (gpu, cpu), text = as_json(info)["devices"], info()[1]
    assert (gpu["target"], gpu["precision"], cpu["device"], cpu["precision"]) == (
        target,
        precision,
        "cpu",
        "ieee",
    )
    assert why in gpu["why"]
    assert all(words in text for words in (gpu["device"], gpu["card"], gpu["why"]))


@pytest.mark.parametrize("target", TARGETS)
def test_info_lists_a_targets_instructions(info, target):
    text, listed = info(target)[1], as_json(info, target)["instructions"]
    assert bool(listed) == bool(TARGETS[target].instructions)
    assert all(each["name"] in text for each in listed)
    assert len({(each["name"], each["type"]) for each in listed}) == len(listed)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("gfx942 --dot 16x16x16 --dtype float32 --precision tf32", ["v_mfma_f32_16x16x8_xf32", "truncated"]),
        ("gfx942 --dot 8x8x8 --precision tf32", ["FMA on the vector units", "too small"]),
        ("gfx950 --dot 32x32x16 --precision tf32", ["steps up to bf16x3", "v_mfma_f32_32x32x16_bf16"]),
        (
            "sm_90 --dot 64x64x8 --precision tf32rn",
            ["wgmma", "padded with zeros to 64x64x16", "nearest TF32"],
        ),
        ("sm_90 --dot 2x64x64x16 --dtype bfloat16", ["mma.sync.aligned.m16n8k16", "does not apply"]),
        ("sm_90 --dot 16x16x4 --precision tf32", ["FMA is faster than padding", "truncated to TF32"]),
        ("sm_90 --dot 8x16x1x16 --precision tf32", ["padded with zeros to 16x2x16"]),
        ("sm_75 --dot 16x16x16 --precision tf32", ["steps up to ieee", "FMA"]),
        ("pvc --dot 16x16x16 --precision tf32", ["DPAS 8x16x8", "8x16 32-bit integers, no VNNI", "not run"]),
        ("pvc --dot 16x4x16 --dtype float16", ["16x16 16-bit integers, with VNNI", "zeros to 16x16x16"]),
        ("pvc --dot 16x16x16", ["FMA", "turns DPAS off"]),
        ("gfx1250 --dot 16x16x16 --precision tf32", ["steps up to ieee", "not in the hardware table"]),
    ],
)
def test_info_tells_what_a_dot_gets(info, arguments, words):
    status, output, _ = info(arguments)
    assert status == 0
    assert [each for each in words if each not in output] == []


def test_a_unit_that_nothing_bounds_gets_no_bound(info):
    bounds = [
        as_json(info, f"{target} --dot 16x16x16 --precision bf16x3")["bound"] for target in ("sm_90", "pvc")
    ]
    assert 2.0**-16 < bounds[0] < 2.0**-14
    assert bounds[1] is None


def test_a_dot_with_no_target_is_for_the_current_gpu(info, machine):
    machine(cuda=[nvidia(7, 5), nvidia(8, 0)]).current = 1
    assert as_json(info, "--dot 16x16x16")["target"] == "sm_80"
    assert as_json(info, "cuda:0")["target"] == "sm_75"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("h100", "sm_90"),
        ("cuda:0", "not a GPU of this machine"),
        ("--dot 16x16x16", "this machine has no GPU; name a target"),
        ("sm_90 --dot 16x16", "MxNxK"),
        ("sm_90 --dot 16x16x24", "powers of two"),
        ("sm_90 --dot 0x16x16", "powers of two"),
        ("sm_90 --dot 2048x2048x16", "too large"),
        ("sm_90 --dot 16x16x16 --dtype complex64", "use one of float64, float32"),
        ("sm_80 --dot 16x16x32 --dtype float8_e4m3fn", "no dot takes 'float8_e4m3fn' on sm_80"),
        ("sm_90 --dot 16x16x16 --precision fp16x3", "use one of highest, high, medium, ieee"),
        ("sm_90 --dot 16x16x16 --warps 0", "power of two"),
        ("sm_90 --precision tf32", "add its tile"),
    ],
)
def test_a_wrong_call_gets_one_line_and_status_2(info, arguments, words):
    status, output, errors = info(arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert words in errors


def test_a_level_is_described_and_the_precisions_are_ranked_for_the_tile(info):
    found = as_json(info, "sm_90 --dot 128x128x32 --warps 8 --precision highest")
    assert (found["runs_as"], found["instruction"]["type"]) == ("guarded bf16x6", "bf16")
    ranking = {each["precision"]: each for each in found["ranking"]}
    assert (next(iter(ranking.values()))["runs_as"], list(ranking)[-1]) == ("tf32", "ieee")
    assert ranking["highest"]["matrix_instructions"] == 6 * (128 // 64) * (128 // 8) * (32 // 16)
    assert as_json(info, "sm_90 --dot 16x16x16 --dtype float16")["ranking"] == []


def test_on_a_small_amd_tile_bfloat16_pieces_rank_behind_ieee_and_no_level_takes_them(info):
    ranking = {each["precision"]: each for each in as_json(info, "gfx942 --dot 16x16x8")["ranking"]}
    assert (
        ranking["bf16x3"]["time"]
        > 1
        >= max(ranking[level]["time"] for level in ("highest", "high", "medium"))
    )
    assert "too small for the tensor cores" in info("gfx942 --dot 8x8x8 --precision tf32")[1]
    assert as_json(info, "gfx942 --dot 8x8x8 --precision tf32")["runs_as"] == "ieee"
