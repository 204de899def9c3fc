"""`assert_matmul_close` passes what is right, fails what is wrong, and says what is."""

import warnings
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch

import dotwise
from dotwise import emulate
from dotwise.numerics.schemes import LEVELS, SCHEMES, TF32
from dotwise.testing import assert_matmul_close
from dotwise.testing.sample import Sample
from dotwise.testing.statistical import _unit_bias
from tests.support import INF, NAN

each_depth = pytest.mark.parametrize("k", [64, 8192])
AS_FLOAT32 = ["ieee", "highest", "fp16x3", "tf32x3", "bf16x6"]

DATA = {
    "normal": lambda k: torch.randn(2, 16, k),
    "positive": lambda k: torch.rand(2, 16, k),
    "constant": lambda k: (torch.rand(2, 16, 1) + 0.1).expand(-1, -1, k),
    "softmax": lambda k: ((5 * torch.randn(16, k)).softmax(1), torch.rand(16, k)),
    "wide": lambda k: torch.randn(2, 16, k) * (4 * torch.randn(2, 16, k)).exp(),
    "alternating": lambda k: (
        (1 + torch.rand(2, 16, k) / 1000) * torch.tensor([[[-1]], [[1]]]) ** torch.arange(k)
    ),
    "up-and-down": lambda k: (torch.rand(16, k) * (torch.arange(k) - k / 2).sign(), torch.rand(16, k)),
}


@cache
def operands(data, k):
    torch.manual_seed(0)
    a, b = DATA[data](k)
    return a.contiguous(), b.T.contiguous()


@cache
def result(data, k, precision, target="sm_90"):
    scheme = LEVELS[precision].fast.name if precision in LEVELS else precision
    return emulate.matmul(*operands(data, k), target=target, precision=scheme)


def failure(actual, a, b, precision, **options):
    with pytest.raises(AssertionError) as caught:
        assert_matmul_close(actual, a, b, precision=precision, **options)
    return str(caught.value)


@pytest.mark.parametrize("k", [64, 2048])
@pytest.mark.parametrize("data", DATA)
def test_every_unit_and_any_more_accurate_result_passes(data, k):
    a, b = operands(data, k)
    for precision, target in [(name, "sm_80") for name in SCHEMES] + [
        ("tf32", "gfx942"),
        ("bf16x3", "gfx90a"),
    ]:
        assert_matmul_close(result(data, k, precision, target), a, b, precision=precision)
    for level in LEVELS:
        assert_matmul_close(result(data, k, level, "sm_80"), a, b, precision=level)
    assert_matmul_close(result(data, k, "bf16x3", "sm_80"), a, b, precision="tf32rn")
    a, b = a.clamp(-1000, 1000).half(), b.clamp(-1000, 1000).half()
    assert_matmul_close(emulate.matmul(a, b, target="sm_70"), a, b, precision="ieee")


@pytest.mark.parametrize("data", DATA)
def test_float32_passes_in_every_usual_order(data):
    a, b = (x.numpy() for x in operands(data, 8192))
    terms = a[:, None] * b.T
    orders = {
        "blas": a @ b,
        "forward": terms.cumsum(-1)[..., -1],
        "backward": terms[..., ::-1].cumsum(-1)[..., -1],
        "pairwise": terms.sum(-1),
        "split-k": terms.reshape(16, 16, 4, -1).cumsum(-1)[..., -1].sum(-1),
        "lanes": terms.reshape(16, 16, -1, 2).cumsum(-2)[..., -1, :].sum(-1),
    }
    for actual in orders.values():
        assert_matmul_close(actual, a, b, precision="ieee")


def test_a_kernel_that_scales_its_result_and_not_its_operand_passes():
    a, b = operands("normal", 8192)
    assert_matmul_close(0.3 * result("normal", 8192, "tf32"), 0.3 * a, b, precision="tf32")


@each_depth
@pytest.mark.parametrize("precision", AS_FLOAT32)
@pytest.mark.parametrize(
    ("data", "given", "words"),
    [("normal", "tf32", "truncated"), ("normal", "tf32rn", "rounded"), ("positive", "tf32", "truncated")],
)
def test_tf32_offered_as_float32_fails_and_is_named(data, given, words, precision, k):
    message = failure(result(data, k, given), *operands(data, k), precision)
    assert f"This has TF32's error, with the operands {words}" in message


@each_depth
@pytest.mark.parametrize("precision", [*SCHEMES, *LEVELS])
def test_a_dropped_term_and_a_wrong_row_fail(precision, k):
    (a, b), right = operands("normal", k), result("normal", k, precision)
    assert_matmul_close(right, a, b, precision=precision)
    assert "outside" in failure(right - a[:, -1:] * b[-1], a, b, precision)
    assert "All of them lie in row 3." in failure(right[[0, 1, 2, 4, *range(4, 16)]], a, b, precision)


@each_depth
@pytest.mark.parametrize("data", ["normal", "positive"])
def test_a_dropped_or_doubled_term_is_named(data, k):
    a, b = operands(data, k)
    assert f"term at k = {k - 1} were left out" in failure(a[:, :-1] @ b[:-1], a, b, "ieee")
    assert "term at k = 5 were counted twice" in failure(a @ b + a[:, 5:6] * b[5], a, b, "ieee")


def test_only_the_statistical_bound_can_tell_tf32_from_a_long_float32_sum():
    given = (result("normal", 8192, "tf32"), *operands("normal", 8192))
    assert_matmul_close(*given, precision="ieee", statistical=False)
    assert "outside the statistical bound of 'ieee', with K = 8192" in failure(*given, "ieee")


def verdict(actual, a, b, precision="highest"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            assert_matmul_close(actual, a, b, precision=precision)
        except AssertionError:
            return "fails"
    return "warns" if any("cannot tell" in str(each.message) for each in caught) else "passes"


def in_tf32(a, b, rounding):
    x, y = (TF32.round_bits(each.view(torch.int32), rounding).view(torch.float32).double() for each in (a, b))
    return (x @ y).float()


@pytest.mark.parametrize("rounding", ["away", "truncate"])
def test_one_long_sum_in_tf32_fails_where_it_can_and_never_passes_in_silence(rounding):
    cases = torch.randn(30, 2, 8192, generator=torch.Generator().manual_seed(0))
    verdicts = Counter(verdict(in_tf32(a, b, rounding), a, b) for a, b in cases)
    assert set(verdicts) == {"fails", "warns"}
    assert verdicts["fails"] > verdicts["warns"]
    assert "fails" not in {verdict(a @ b, a, b) for a, b in cases[:10]}


def test_many_long_sums_tell_the_two_apart():
    torch.manual_seed(4)
    a, b = torch.randn(16, 65536), torch.randn(65536, 16)
    assert (verdict(in_tf32(a, b, "away"), a, b), verdict(a @ b, a, b)) == ("fails", "passes")


def test_the_warning_is_for_data_that_hide_tf32s_loss():
    a, b = operands("normal", 64)
    assert {verdict(a @ b, a, b, precision) for precision in [*SCHEMES, *LEVELS]} == {"passes"}
    assert verdict(a.round() @ b.round(), a.round(), b.round()) == "passes"
    a, b = operands("positive", 8192)
    assert (verdict(a @ b, a, b), verdict(a @ b, a, b, "high")) == ("warns", "passes")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_what_a_unit_truncates_in_a_block_is_within_the_bounds_term_for_it(target):
    # Each small product is cut away beside the 1 that the block starts with, and no other term is in play.
    a, b = torch.full((1, 256), 2.0**-25 - 2.0**-35), torch.ones(256, 1)
    a[:, ::32], a[:, 31::32] = 1, -1
    error = (emulate.matmul(a, b, target=target, precision="fp16x3") - a.double() @ b.double()).abs().item()
    sample = Sample(torch.zeros(1), a.numpy(), b.T.numpy(), None)
    term = _unit_bias(
        SCHEMES["fp16x3"], sample, np.pad(sample.products.cumsum(1), ((0, 0), (1, 0))), 0
    ).item()
    assert term / 8 < error <= term


def test_a_failure_names_the_worst_element_and_its_error_in_units_of_the_bound():
    a, b, actual = torch.ones(2, 3, 4), torch.ones(4), torch.full((2, 3), 4.0)
    actual[1, 2], actual[0, 0] = 4 + 2.0**-16, 4 + 2.0**-18
    assert failure(actual, a, b, "ieee").splitlines()[:2] == [
        "2 of 6 elements are outside the worst-case bound of 'ieee', with K = 4.",
        "The worst is at (1, 2): 4.00001526 for 4, an error of 16 times its bound.",
    ]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda a, b: a.bfloat16().float() @ b.bfloat16().float(), "This has bfloat16's error."),
        (lambda a, b: (a @ b).half().float(), "Its values were rounded to float16."),
        (lambda a, b: a @ b + torch.randn(16, 16) / 400, "about TF32's error in size"),
        (lambda a, b: (a @ b).T, "No precision errs like this."),
    ],
)
def test_other_faults_are_told_apart(spoil, words):
    a, b = operands("normal", 64)
    assert words in failure(spoil(a, b), a, b, "ieee")


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_the_scale_of_the_data_changes_no_verdict(scale):
    a, b = (x * scale for x in operands("normal", 64))
    assert_matmul_close(a @ b, a, b, precision="ieee")
    assert "TF32" in failure(emulate.matmul(a, b, target="sm_90", precision="tf32"), a, b, "ieee")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1, 1e-6, 1e4])
def test_a_narrow_result_is_allowed_one_rounding_and_no_more(dtype, scale):
    a, b = operands("normal", 64)
    rounded = (scale * a @ b).to(dtype)
    assert_matmul_close(rounded, scale * a, b, precision="ieee")
    assert "outside" in failure((rounded.view(torch.int16) - 2).view(dtype), scale * a, b, "ieee")


def test_a_float64_result_and_one_that_requires_grad_pass():
    a, b = (x.clone().requires_grad_() for x in operands("normal", 64))
    assert_matmul_close(a.double() @ b.double(), a, b, precision="ieee")
    assert_matmul_close(a[0] @ b[:, 0], a[0], b[:, 0], precision="ieee")


def test_c_is_added_and_broadcast():
    (a, b), c = operands("normal", 64), torch.randn(16)
    assert_matmul_close(a @ b + c, a, b, c=c, precision="ieee")
    assert "outside" in failure(a @ b, a, b, "ieee", c=c)


@pytest.mark.parametrize("precision", ["ieee", "tf32", "fp16x3"])
@pytest.mark.parametrize(
    ("place", "value"), [(0, NAN), (0, -INF), (0, 1e38), (1, INF), (1, 0), (2, NAN), (2, INF)]
)
def test_inf_and_nan_must_stand_where_ieee_puts_them(place, value, precision):
    a, b = torch.tensor([[INF, 1], [NAN, 1], [1, 1]]), torch.ones(2)
    actual = a @ b
    assert_matmul_close(actual, a, b, precision=precision)
    actual[place] = value
    assert f"The worst is at ({place},)" in failure(actual, a, b, precision)


@pytest.mark.parametrize(("m", "k"), [(0, 4), (3, 0)])
def test_empty_operands_pass(m, k):
    for options in ({}, {"target": "sm_90"}):
        assert_matmul_close(
            torch.zeros(m, 2), torch.ones(m, k), torch.ones(k, 2), precision="tf32", **options
        )


@pytest.mark.parametrize("precision", SCHEMES)
def test_with_a_target_one_last_bit_fails(precision):
    (a, b), actual = operands("normal", 64), result("normal", 64, precision).clone()
    assert_matmul_close(actual, a, b, precision=precision, target="sm_90")
    assert_matmul_close(actual.bfloat16(), a, b, precision=precision, target="sm_90")
    actual.view(torch.int32)[2, 7] ^= 1
    message = failure(actual, a, b, precision, target="sm_90")
    assert message.startswith(f"1 of 256 elements is not the bits of {precision!r} on sm_90")
    assert "The worst is at (2, 7)" in message


def test_with_a_target_the_wrong_sign_of_a_zero_fails():
    assert "not the bits" in failure(-torch.zeros(()), torch.zeros(4), torch.ones(4), "tf32", target="sm_90")


def test_what_the_guard_recomputes_is_still_held_to_the_bound():
    a, b = torch.tensor([1e20, 1.5, 2.5]), torch.tensor([0.0, 1, 1])
    assert_matmul_close(torch.tensor(4 + 2.0**-21), a, b, precision="fp16x3", target="sm_90")
    assert "worst-case bound" in failure(torch.tensor(4.1), a, b, "fp16x3", target="sm_90")


def test_other_bits_are_traced_to_a_block_or_a_precision():
    a, b = operands("normal", 64)
    looped = emulate.matmul(a, b, target="sm_90", precision="tf32x3", block_k=16)
    assert "These are the bits of block_k=16." in failure(looped, a, b, "tf32x3", target="sm_90")
    assert "the bits of precision='tf32'" in failure(
        result("normal", 64, "tf32"), a, b, "ieee", target="sm_90"
    )
    assert "only the order" in failure(result("normal", 64, "tf32"), a, b, "tf32", target="sm_80")


A = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"precision": "float32"}, ValueError, r"unknown precision 'float32'; use a level \(highest"),
        ({"precision": None}, TypeError, "unknown precision None"),
        ({"target": "h100"}, ValueError, "unknown target 'h100'; use one of sm_70"),
        ({"block_k": 32}, ValueError, "it needs a target"),
        ({"actual": A[0]}, ValueError, r"actual has shape \(4,\); it must be that of a @ b, \(4, 4\)"),
        ({"actual": A.astype(int)}, TypeError, "actual is int64; convert it to one of"),
    ],
)
def test_a_wrong_call_is_no_assertion_error(change, error, words):
    with pytest.raises(error, match=words):
        dotwise.testing.assert_matmul_close(**{"actual": 4 * A, "a": A, "b": A, "precision": "ieee"} | change)


def test_a_target_whose_bits_are_unknown_is_held_to_the_bounds():
    a, b = torch.randn(2, 32, 32)
    dotwise.testing.assert_matmul_close(a @ b, a, b, precision="ieee", target="gfx1151", block_k=16)
    assert "TF32's error" in failure(
        emulate.matmul(a, b, target="sm_90", precision="tf32"), a, b, "ieee", target="pvc"
    )


def test_at_a_level_the_bits_of_any_of_its_dots_pass_and_no_others():
    a, b = torch.randn(2, 64, 64)
    for precision in ("highest", "ieee"):
        bits = emulate.matmul(a, b, target="sm_90", precision=precision, block_k=32)
        dotwise.testing.assert_matmul_close(bits, a, b, precision="highest", target="sm_90", block_k=32)
    other = emulate.matmul(a, b, target="sm_90", precision="tf32x3")
    assert "These are the bits of precision='tf32x3'" in failure(other, a, b, "highest", target="sm_90")
