"""Failures that people have reported with `tl.dot`. Those about the setting are in test_policy.py."""

import pytest
import torch

from dotwise.numerics.bounds import dot_bound
from dotwise.numerics.schemes import DOT_SCHEMES
from tests.language import compiling
from tests.language.cases import Case
from tests.language.running import check, dot, draw
from tests.language.test_matrix import COMPILED
from tests.support import assert_same_bits

JUST_OVER_A_TIE, ONE = torch.tensor([[1 + 2.0**-11 + 2.0**-12]]), torch.ones(1, 1)


@pytest.mark.parametrize("precision", DOT_SCHEMES)
def test_tiles_of_16x8_and_8x16_multiply(precision):
    check(Case(16, 16, 8, precision))
    check(Case(8, 8, 16, precision))


@pytest.mark.parametrize("target", COMPILED)
def test_tiles_of_16x8_and_8x16_compile_everywhere(compiler, target):
    for case in (Case(16, 16, 8, "tf32"), Case(16, 16, 8, a="bf16", b="bf16")):
        assert compiler(compiling.refusal, compiling.compile_case, target, case) is None


def test_bfloat16_tiles_give_bfloat16_summed_in_float32_and_rounded_once():
    # In bfloat16 every 1 would vanish beside 256, and truncating 287 would give 286.
    a = torch.tensor([[256.0] + [1.0] * 31]).bfloat16()
    assert_same_bits(
        dot(a, torch.ones(32, 1).bfloat16(), "ieee", out="bf16"), torch.tensor([[288.0]]).bfloat16()
    )


def test_of_a_float32_tile_and_a_bfloat16_one_the_narrower_is_widened():
    a, b = draw("fp32", 16, 16), draw("bf16", 16, 16)
    assert_same_bits(dot(a, b, "ieee"), dot(a, b.float(), "ieee"))
    assert_same_bits(dot(b, a, "ieee"), dot(b.float(), a, "ieee"))


@pytest.mark.parametrize("type", ["fp32", "bf16"])
def test_a_literal_tf32_compiles_on_gfx950(compiler, type):
    case = Case(32, 32, 32, "tf32", type, type)
    assert "input_precision" in compiler(compiling.refusal, compiling.compile_case, "gfx950", case, True)
    assert compiler(compiling.instructions, "gfx950", case) == {"v_mfma_f32_32x32x16_bf16"}


def test_a_literal_tf32_is_more_accurate_on_gfx950(interpret_as):
    interpret_as("gfx950")
    a, b = draw("fp32", 32, 32).double(), draw("fp32", 32, 32).double()
    error = (dot(a.float(), b.float(), "tf32") - a @ b).abs() / (a.abs() @ b.abs())
    assert error.max() <= dot_bound(DOT_SCHEMES["bf16x3"], 32) < dot_bound(DOT_SCHEMES["tf32rn"], 32)


@pytest.mark.usefixtures("like_nvidia")
def test_a_tf32_dot_shows_its_error_under_the_interpreter_as_on_a_gpu():
    a = draw("fp32", 16, 16)
    assert_same_bits(dot(a, torch.eye(16), "tf32"), (a.view(torch.int32) & -(2**13)).view(torch.float32))


@pytest.mark.usefixtures("like_nvidia")
def test_tf32_truncates_on_nvidia_and_tf32rn_rounds():
    assert dot(JUST_OVER_A_TIE, ONE, "tf32").item() == 1
    assert dot(JUST_OVER_A_TIE, ONE, "tf32rn").item() == 1 + 2.0**-10


def test_tf32_rounds_on_intel(interpret_as):
    interpret_as("pvc")
    assert dot(JUST_OVER_A_TIE, ONE, "tf32").item() == 1 + 2.0**-10
