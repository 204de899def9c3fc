from itertools import product

import pytest

from dotwise.hardware import NEWEST_TRITON, OLDEST_TRITON, TARGETS, Dot, find_target
from dotwise.hardware.dot_plan import plan_dot, step_up
from dotwise.numerics.bounds import dot_bound, relative_bound
from dotwise.numerics.schemes import DOT_PRECISIONS, DOT_SCHEMES, IEEE, LEVELS


def plan(target, precision, tile=(64, 64, 64), type="fp32", triton=NEWEST_TRITON):
    return plan_dot(find_target(target), triton, type, DOT_PRECISIONS[precision], Dot(*tile))


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_step_up_never_widens_the_bound(target):
    for scheme in DOT_SCHEMES.values():
        for k in (2**power for power in range(14)):
            assert dot_bound(step_up(target, scheme), k) <= dot_bound(scheme, k), (scheme.name, k)


@pytest.mark.parametrize("name", ["gfx1030", "gfx1250", "sm_61", "cpu"])
def test_an_unknown_target_gets_ieee(name):
    assert {step_up(find_target(name), scheme) for scheme in DOT_SCHEMES.values()} == {IEEE}


def test_tritons_bfloat16_modes_get_a_whole_instruction_though_it_accepts_half():
    depths = {name: plan("sm_90", name, (128, 128, 8)).dot.k for name in DOT_SCHEMES}
    assert depths == {"ieee": 8, "tf32": 8, "tf32rn": 8, "tf32x3": 8, "bf16x3": 16, "bf16x6": 16}


def test_int8_on_amd_is_padded_while_triton_would_add_it_in_float32():
    depths = [plan("gfx942", "ieee", (4, 4, 2), "int8", v).dot.k for v in (OLDEST_TRITON, NEWEST_TRITON)]
    assert depths == [4, 2]


@pytest.mark.parametrize(
    ("precision", "multiplied"), [("tf32x3", "tf32"), ("bf16x3", "bf16"), ("bf16x6", "bf16")]
)
def test_on_intel_the_pieces_are_cut_here_so_that_they_reach_dpas(precision, multiplied):
    found = plan("pvc", precision)
    assert (found.cut, found.multiplied) == (DOT_SCHEMES[precision], multiplied)


def test_int8_that_float32_cannot_sum_exactly_is_refused():
    assert plan("sm_75", "ieee", (1, 1, 1024), "int8").given == "fp32"
    with pytest.raises(ValueError, match="K up to 1024, not 2048"):
        plan("sm_75", "ieee", (1, 1, 2048), "int8")


@pytest.mark.parametrize(
    ("precision", "type", "tile", "runs"),
    [
        ("ieee", "fp32", (64, 64, 4), "ieee"),
        ("ieee", "fp32", (64, 64, 8), "padded"),
        ("ieee", "fp32", (64, 64, 4, None, 1), "padded"),
        ("ieee", "fp32", (64, 64, 4, 2), "padded"),
        ("bf16x3", "fp32", (64, 64, 4), "ieee"),
        ("tf32", "fp32", (32, 32, 4), "tf32"),
        ("tf32", "fp32", (32, 32, 8), "padded"),
        ("ieee", "fp16", (16, 16, 2), None),
        ("ieee", "fp16", (16, 16, 4), "padded"),
    ],
)
def test_a_shallow_dot_is_fma_while_each_thread_has_few_products(precision, type, tile, runs):
    found = plan("sm_90", precision, tile, type, OLDEST_TRITON)
    if runs == "padded":
        assert (found.mode, found.dot.k) == (precision, 16)
    else:
        assert (found.mode, found.dot.k, found.scheme) == (None, tile[2], DOT_SCHEMES.get(runs))


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_level_keeps_its_bound_and_is_never_both_slower_and_coarser_than_ieee(target):
    for level, triton in product(LEVELS.values(), (OLDEST_TRITON, NEWEST_TRITON)):
        for tile in product((1, 16, 64), (8, 16, 128), (2, 8, 16, 64, 512)):
            found, exact = (plan(target.name, name, tile, triton=triton) for name in (level.name, "ieee"))
            if found.scheme is IEEE:
                continue
            assert found.instruction(target, triton)
            assert found.cost(target, triton).time < exact.cost(target, triton).time
            promised = (
                relative_bound(IEEE, tile[2]) if found.guarded else dot_bound(level.promised_scheme, tile[2])
            )
            assert dot_bound(found.scheme, tile[2], target.unit) <= promised


@pytest.mark.parametrize(
    ("target", "tile", "expected"),
    [
        ("sm_90", (64, 8, 32), ["ieee", "tf32rn", "tf32"]),
        ("sm_90", (64, 64, 32), ["guarded bf16x6", "tf32rn", "tf32"]),
        ("sm_90", (16, 16, 16), ["ieee", "tf32rn", "tf32"]),
        ("sm_80", (64, 64, 32), ["ieee", "tf32rn", "tf32"]),
        ("gfx942", (16, 16, 8), ["ieee", "ieee", "tf32"]),
        ("gfx950", (128, 128, 32), ["ieee", "bf16x3", "bf16"]),
        ("gfx1100", (64, 64, 64), ["ieee", "ieee", "ieee"]),
    ],
)
def test_the_dot_that_each_level_takes(target, tile, expected):
    assert [plan(target, level, tile).runs_as for level in LEVELS] == expected


def test_the_estimate_ranks_the_schemes_as_an_h100_ran_them():
    times = {
        name: plan("sm_90", name, (128, 128, 32, None, 8)).cost(TARGETS["sm_90"], NEWEST_TRITON).time
        for name in DOT_SCHEMES
    }
    assert sorted(times, key=times.get) == ["tf32", "tf32rn", "bf16x3", "tf32x3", "bf16x6", "ieee"]


def test_tf32_with_eight_columns_is_kept_from_the_instruction_that_is_blamed_for_illegal_addresses():
    assert [plan("sm_90", "tf32", (64, 8, 16), triton=each).dot.n for each in ((3, 7), (3, 8))] == [8, 16]


@pytest.mark.parametrize("tile", [(8, 8, 8), (16, 16, 4)])
def test_a_tile_that_is_too_small_for_amds_tf32_instruction_runs_as_ieee(tile):
    assert plan("gfx942", "tf32", tile).runs_as == "ieee"
