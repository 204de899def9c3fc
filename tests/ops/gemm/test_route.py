"""Routing is a rule on numbers, so every card can be described here."""

from itertools import product

import pytest
import torch

from dotwise.hardware import TARGETS, Gpu, find_target
from dotwise.numerics.schemes import FP16X3, LEVELS, SCHEMES
from dotwise.ops.gemm import cost
from dotwise.ops.gemm.aten import TAKEN
from dotwise.ops.gemm.lookup import find_route_on
from dotwise.ops.gemm.plan import Split
from dotwise.ops.gemm.problem import describe
from dotwise.ops.gemm.route import route_problem
from dotwise.ops.gemm.rules import LONG_K, MIN_K, rules_for
from dotwise.ops.policy import MARGIN
from dotwise.runtime.machine import Machine
from dotwise.runtime.shapes import Strided
from dotwise.split.plan import split_blocks


def card(name):
    return Machine("cuda:0", Gpu(find_target(name), 132))


def problem(m, n, k):
    return describe(Strided((m, k), (k, 1)), Strided((k, n), (1, k)))


def route(shape, target="sm_90", level="highest", setting="ieee"):
    return route_problem(
        problem(*shape), LEVELS[level], card(target), setting, setting in LEVELS[level].settings
    )


@pytest.mark.parametrize(
    ("shape", "split", "swap_ab", "sliced"),
    [
        ((4096, 4096, 4096), Split.BEFOREHAND, False, False),
        ((2048, 1280, 32768), Split.BEFOREHAND, False, True),
        ((768, 768, 32768), Split.ONE_IN_KERNEL, False, True),
        ((256, 4096, 4096), Split.ONE_IN_KERNEL, True, True),
        ((32768, 128, 4096), Split.ONE_IN_KERNEL, False, False),
        ((128, 32768, 4096), Split.ONE_IN_KERNEL, True, False),
    ],
)
def test_each_kind_of_shape_gets_its_kernel(shape, split, swap_ab, sliced):
    plan = route(shape).plan
    assert (plan.scheme, plan.split, plan.swap_ab, plan.slices > 1) == (FP16X3, split, swap_ab, sliced)


@pytest.mark.parametrize(("side", "columns"), [(128, 128), (192, 192), (256, 256), (512, 256)])
def test_a_streamed_tile_is_as_wide_as_the_smaller_operand_allows(side, columns):
    plan = route((side, 16384, 4096)).plan
    assert (plan.split, plan.swap_ab, plan.tile.n) == (Split.ONE_IN_KERNEL, True, columns)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (512, 512, 512), (1, 65536, 65536), (65536, 65536, 63), (0, 4096, 4096), (2**31, 512, 512)],
)
def test_small_thin_shallow_and_overlong_shapes_go_to_pytorch(shape):
    assert route(shape).engine == "torch"


@pytest.mark.parametrize(
    ("target", "triton", "recomputes"),
    [("sm_100", (3, 7), False), ("sm_100", (3, 8), True), ("sm_80", (3, 6), True)],
)
def test_a_level_recomputes_tiles_only_where_that_fits_the_card(monkeypatch, target, triton, recomputes):
    monkeypatch.setattr("dotwise.hardware.toolchain.table_version", lambda: triton)
    assert bool(route((8192, 8192, 8192), target).plan.recompute) == recomputes
    assert route_problem(problem(64, 64, 64), SCHEMES["bf16x6"], card(target)).plan.scheme.name == "bf16x6"


@pytest.mark.parametrize(("step", "engine"), [(2, "triton"), (64, "torch")])
def test_values_that_lie_apart_cost_the_split_only_the_sectors_that_hold_them(step, engine):
    found = describe(Strided((4992, 21888), (21888 * step, step)), Strided((21888, 128), (128, 1)))
    assert route_problem(found, LEVELS["highest"], card("sm_90"), "ieee", True).engine == engine


def test_a_long_sum_is_sliced_where_that_lets_the_split_share_sectors_across_rows():
    found = describe(Strided((128, 8192), (8192, 1)), Strided((8192, 16896), (2 * 16896, 2)))
    plan = route_problem(found, LEVELS["highest"], card("sm_90"), "ieee", True).plan
    assert plan.slices > 1
    assert all(block.rows > 1 for block in split_blocks([found.b], plan.slice_k(found.k)))


def test_pytorch_pays_for_a_copy_of_an_operand_with_no_stride_of_one_unless_we_copy_it_too():
    def seconds(strides):
        found = describe(Strided((16, 512, 512), strides), Strided((16, 512, 512), (2**18, 512, 1)))
        return cost.torch_time(found, find_target("sm_90").rates, 132, tf32=False)

    assert seconds((2**19, 1024, 2)) > seconds((2**18, 512, 1)) == seconds((1, 2**13, 16))


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_89", "sm_120", "gfx942", "gfx950", "gfx1100"])
def test_a_level_takes_the_fast_path_only_where_the_table_says_that_it_pays(target):
    assert route((8192, 8192, 8192), target).engine == "torch"


@pytest.mark.parametrize(
    ("shape", "target", "scheme"),
    [((8, 8, 8), "sm_90", "ieee"), ((8, 8, 512), "sm_90", "fp16x3"), ((4096, 4096, 4096), "sm_86", "ieee")],
)
@pytest.mark.parametrize("setting", ["tf32", "unheard-of"])
def test_a_setting_too_coarse_for_the_level_never_reaches_pytorchs_kernel(shape, target, scheme, setting):
    assert route(shape, target, setting=setting).plan.scheme.name == scheme


@pytest.mark.parametrize(
    "a",
    [
        Strided((32768, 4093), (4093, 1)),
        Strided((32768, 4096), (4096, 1), False),
        Strided((32768, 4096), (8192, 2)),
    ],
)
def test_an_operand_that_cannot_be_read_in_vectors_is_never_streamed(a):
    found = describe(a, Strided((a.shape[1], 128), (128, 1)))
    assert (
        route_problem(found, LEVELS["highest"], card("sm_90"), "tf32", False).plan.split is Split.BEFOREHAND
    )


@pytest.mark.parametrize(("shape", "both"), [((32768, 128, 4096), False), ((128, 128, 147456), True)])
def test_only_hopper_gets_the_specialised_streamed_kernel_and_a_plain_one_stands_in_for_it(shape, both):
    plan = route(shape).plan
    assert (plan.describes_operands, plan.split is Split.BOTH_IN_KERNEL) == (True, both)
    machine = card("sm_90")._replace(gluon=False)
    plain = route_problem(problem(*shape), LEVELS["highest"], machine, "tf32", False).plan
    assert not plain.warp_specialised
    assert plain.slices > 1 or not both
    for target in ("sm_80", "sm_100"):
        assert not route(shape, target, setting="tf32").plan.warp_specialised


@pytest.mark.parametrize(
    "a",
    [Strided((32768, 4096), (4, 1)), Strided((2, 3, 8192, 4096), (2**25, 2**26, 4096, 1))],
    ids=["overlap", "batches"],
)
def test_an_operand_that_no_descriptor_fits_is_not_read_by_the_copy_engine(a):
    found = describe(a, Strided((4096, 128), (128, 1)))
    plan = route_problem(found, LEVELS["highest"], card("sm_90"), "tf32", False).plan
    assert not plan.describes_operands or plan.swap_ab


@pytest.mark.parametrize(("side", "mirrored"), [(128, False), (512, True)])
def test_a_gram_matrix_is_mirrored_unless_that_would_lose_to_pytorch(side, mirrored):
    x = torch.empty(147456, side, device="meta")
    whole = find_route_on(x.T, x, "highest", card("sm_90").gpu)
    assert (whole.engine, whole.may_mirror, whole.plan.mirrored) == ("triton", True, False)
    assert whole.mirrored.plan.mirrored == mirrored


def test_high_is_measured_against_pytorchs_kernel_as_it_is_set():
    assert route((2048, 2048, 2048), level="high").scheme.name == "fp16x1"
    assert route((2048, 2048, 2048), level="high", setting="tf32").engine == "torch"
    assert route((4096, 4096, 4096), level="high", setting="tf32").scheme.name == "fp16x1"


def test_a_named_scheme_has_one_plan_whatever_the_shape():
    shapes = [(1, 1, 1), (128, 32768, 4096), (768, 768, 32768)]
    assert len({route_problem(problem(*shape), FP16X3, card("sm_90")).plan for shape in shapes}) == 1


@pytest.mark.parametrize(
    ("machine", "scheme", "words"),
    [
        (card("sm_75"), "fp16x3", r"'fp16x3' cannot run on cuda:0 \(sm_75\); use a level or ieee$"),
        (card("gfx950"), "tf32", "'tf32' cannot run on cuda:0"),
        (Machine("cuda:0", None, "Triton is missing"), "ieee", "Triton is missing"),
        (Machine("mps:0", None, "no kernels", float64=False), "fp16x3", "cannot run on mps:0"),
    ],
)
def test_a_scheme_that_the_device_cannot_run_is_an_error(machine, scheme, words):
    with pytest.raises(ValueError, match=words):
        route_problem(problem(0, 8, 8), SCHEMES[scheme], machine)


@pytest.mark.parametrize(("dtype", "sms"), [(torch.float32, 8), (torch.complex64, 108)])
def test_the_hooks_quick_test_turns_small_products_away_and_none_that_a_level_would_take(dtype, sms):
    sizes, outcomes = [2**power for power in range(0, 25, 2)] + [MIN_K], set()
    for m, n, k in product(sizes, repeat=3):
        a, b = (torch.empty(each, dtype=dtype, device="meta") for each in ((m, k), (k, n)))
        small = TAKEN["mm"].too_small(a, b)
        assert TAKEN["addmm"].too_small(b[0], a, b) == small
        outcomes.add((small, find_route_on(a, b, "highest", Gpu(find_target("sm_90"), sms)).engine))
    assert outcomes == {(True, "torch"), (False, "torch"), (False, "triton")}


def batch_of(count, m, n, k):
    return torch.empty(count, m, k, device="meta"), torch.empty(count, n, k, device="meta").mT


@pytest.mark.parametrize(
    ("sizes", "engine"),
    [
        ((4, 32, 32, 65536), "triton"),
        ((2, 64, 64, 16384), "triton"),
        ((4, 32, 32, 16384), "triton"),
        ((4, 17, 17, 65536), "triton"),
        # cuBLAS slices the K of a single product itself, is quick on a short K, and has vector kernels.
        ((1, 64, 64, 65536), "torch"),
        ((64, 64, 64, 1024), "torch"),
        ((32, 1, 128, 65536), "torch"),
        # Up to a side of 16, its kernels round less than ours.
        ((4, 16, 16, 65536), "torch"),
        ((4, 16, 64, 65536), "torch"),
    ],
)
def test_a_batch_of_small_results_is_taken_for_its_long_k_since_cublas_does_not_slice_it(sizes, engine):
    found = find_route_on(*batch_of(*sizes), "highest", card("sm_90").gpu)
    assert (found.engine, bool(found.plan) and found.plan.slices > 1) == (engine, engine == "triton")


@pytest.mark.parametrize("target", [name for name, each in TARGETS.items() if each.rates])
def test_no_card_takes_a_batch_with_a_side_of_16_where_cublas_rounds_less(target):
    for sizes in product((2, 64, 4096), (8, 16), (16, 512), (1024, LONG_K, 2**17)):
        assert find_route_on(*batch_of(*sizes), "highest", card(target).gpu).engine == "torch", sizes


def test_the_quick_test_turns_away_no_batch_that_a_level_would_take():
    sides, outcomes = (1, 16, 17, 64), set()
    for sizes in product((1, 2, 16), sides, sides, (128, LONG_K - 1, LONG_K, 2**17)):
        a, b = batch_of(*sizes)
        small = TAKEN["bmm"].too_small(a, b)
        assert TAKEN["baddbmm"].too_small(b[0, 0], a, b) == small
        outcomes.add((small, find_route_on(a, b, "highest", card("sm_90").gpu).engine))
    assert outcomes == {(True, "torch"), (False, "torch"), (False, "triton")}
    assert TAKEN["bmm"].too_small(*batch_of(32, 1, 128, 32768))


def test_the_quick_test_turns_away_any_other_dtype_and_a_large_weight_that_meets_one_token():
    x = torch.empty(8192, 8192, device="meta")
    pairs = (x, x), (x.bfloat16(), x.bfloat16()), (x[:1], x)
    assert [TAKEN["mm"].too_small(*each) for each in pairs] == [False, True, True]


@pytest.mark.parametrize(
    ("k", "engine", "depth"), [(127, "torch", None), (255, "triton", 32), (256, "triton", 64)]
)
def test_rounding_lifts_no_sum_over_a_limit_that_protects_accuracy(k, engine, depth):
    found = route((8192, 8192, k))
    assert (found.engine, found.plan and found.plan.tile.k) == (engine, depth)


def test_a_product_that_the_card_would_win_stays_pytorchs_where_the_host_cannot_keep_up():
    found, gpu = route((768, 768, 768)), card("sm_90").gpu
    rules = found.choices[0].rules
    on_card = min(rules.time(each, gpu).card for each in rules.plans(FP16X3, gpu, False))
    assert (found.engine, MARGIN * on_card < rules.baseline_time(gpu)) == ("torch", True)


def test_a_complex_product_pays_for_its_real_form():
    real, complex = (
        route_problem(problem(1024, 1024, 1024), LEVELS["highest"], card("sm_90"), complex=each)
        for each in (False, True)
    )
    assert (real.engine, complex.engine) == ("triton", "torch")


def test_rounding_keeps_rows_that_overlap_from_tma():
    found = describe(Strided((32768, 4096), (64, 1)), Strided((4096, 128), (128, 1)))
    assert [x.a.describable(4096) for x in (found, rules_for(found).problem)] == [False, False]


def test_pieces_with_more_rows_than_a_descriptor_counts_are_read_by_pointers():
    assert [route((each, 128, 128), setting="tf32").plan.descriptors for each in (2**29, 2**30)] == [
        True,
        False,
    ]
