"""Kernels in Triton's interpreter while it emulates a GPU."""

import pytest
import torch

import dotwise
from dotwise import emulate
from dotwise.numerics.schemes import SCHEMES
from dotwise.testing import assert_matmul_close
from tests.support import INF, assert_same_bits, setting

pytest.importorskip("triton", "3.6")

from triton.runtime.errors import InterpreterError

from tests.emulate.kernel import multiply
from tests.language.running import dot, draw

pytestmark = pytest.mark.oldest_triton


@pytest.mark.parametrize("way", ["tl_dot", "bare", "+="])
@pytest.mark.parametrize(
    ("target", "precision"), [("sm_90", "tf32"), ("sm_80", "ieee"), ("gfx942", "bf16x6")]
)
def test_a_loop_has_the_targets_bits_however_it_accumulates(emulating, target, precision, way):
    emulating(target)
    a, b, c = torch.randn(3, 64, 64)
    actual = multiply(a, b, c, precision, 64, 32, way)
    assert_matmul_close(actual, a, b, c=c, precision=precision, target=target, block_k=32)


@pytest.mark.parametrize(
    ("target", "default"), [("sm_90", "tf32"), ("gfx942", "tf32"), ("gfx90a", "ieee"), ("sm_70", "ieee")]
)
def test_a_dot_with_no_precision_gets_the_targets_default(emulating, target, default):
    emulating(target)
    a, b = torch.randn(2, 32, 32)
    assert_matmul_close(multiply(a, b, None, None, 32, 32, "bare"), a, b, precision=default, target=target)


@pytest.mark.parametrize(
    ("target", "precision", "depth", "words"),
    [("gfx90a", "tf32", 16, "input_precision"), ("sm_90", "ieee", 4, "K >= ")],
)
def test_what_the_targets_compiler_refuses_is_refused(emulating, target, precision, depth, words):
    emulating(target)
    with pytest.raises(InterpreterError, match=words):
        dot(torch.ones(16, depth), torch.ones(depth, 16), precision, bare=True)


def test_a_bare_dot_of_bfloat16_works(emulating):
    emulating("sm_90")
    a, b = draw("bf16", 2, 16, 32), draw("bf16", 2, 32, 16)
    assert_same_bits(dot(a, b, "ieee", bare=True), emulate.matmul(a, b, target="sm_90"))


def test_a_shallow_dot_is_a_chain_that_rounds_once_a_step(emulating):
    emulating("sm_90")
    a, b = torch.randn(16, 4), torch.randn(4, 16)
    assert_same_bits(dot(a, b, "ieee"), emulate.matmul(a, b, target="sm_90"))


def test_integers_stay_exact_and_8_bit_floats_are_declared_not_emulated(emulating):
    emulating("sm_90")
    a = draw("int8", 32, 32)
    assert torch.equal(dot(a, a, "ieee"), a.int() @ a.int())
    with pytest.warns(RuntimeWarning, match="does not emulate a dot of fp8e5"):
        dot(draw("fp8e5", 32, 32), draw("fp8e5", 32, 32), "ieee")


@pytest.mark.parametrize(
    ("target", "precision"),
    [*(("sm_90", name) for name in SCHEMES), ("sm_80", "fp16x3"), ("gfx90a", "bf16x3")],
)
def test_the_kernels_of_matmul_have_the_emulators_bits(emulating, target, precision):
    emulating(target)
    a, b, bias = torch.randn(9, 140), torch.randn(140, 7), torch.randn(7)
    # A single term, a value that the guard must judge, a subnormal result, and Inf.
    a[0, 1:], a[1, 0], b[0, :3], a[3, 5] = 0, 1e15, 0, INF
    a[2], bias[:2] = a[2] * 1e-41, 0
    actual = dotwise.linear(a, b.T, bias, precision=precision)
    assert_matmul_close(actual, a, b, c=bias, precision=precision, target=target)


def test_the_cpu_answers_as_the_target_only_meanwhile(emulating):
    from dotwise.emulate import interpreter, targets

    a, b = torch.randn(2, 16, 64), torch.randn(2, 64, 16)
    before = dot(a, b, "tf32", bare=True)
    with setting("high"):
        with interpreter.emulating(targets.MODELLED_TARGETS["sm_90"]):
            assert dotwise.current_dot_precision("cpu") == "tf32"
            assert dotwise.current_dot_precision("gfx90a") == "ieee"
            assert not torch.equal(dot(a, b, "tf32", bare=True), before)
        assert dotwise.current_dot_precision("cpu") == "ieee"
    assert_same_bits(dot(a, b, "tf32", bare=True), before)


@pytest.mark.parametrize("precision", ["ieee", "tf32", "tf32rn", "highest", "high"])
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_bits_of_a_tile_of_8x8x8_can_be_checked(emulating, target, precision):
    from dotwise.testing import assert_matmul_close
    from tests.language.running import dot

    emulating(target)
    a, b = torch.randn(2, 8, 8)
    assert_matmul_close(dot(a, b, precision), a, b, precision=precision, target=target, block_k=8)
