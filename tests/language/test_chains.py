"""Dots that follow each other through one accumulator in a loop. Older Tritons get them wrong on sm_100."""

from dataclasses import replace

import pytest
import torch

from dotwise.hardware import TARGETS, toolchain
from dotwise.language import call
from dotwise.testing import assert_matmul_close
from tests.language import chaining
from tests.support import DEVICE

pytestmark = pytest.mark.oldest_triton

FAULTY = toolchain.table_version() < TARGETS["sm_100"].instructions[0].family.chains_since


@pytest.mark.parametrize("form", ["bare", "bare +="])
def test_tl_dot_itself_reads_a_sum_before_it_is_ready_on_just_the_versions_in_the_table(compiler, form):
    assert bool(compiler(chaining.early_reads, "sm_100", form, "fp16", "ieee")) == FAULTY


@pytest.mark.parametrize(
    ("target", "form", "type", "precision"),
    [
        ("sm_100", "acc", "fp16", "ieee"),
        ("sm_100", "+=", "fp16", "ieee"),
        ("sm_100", "mixed", "fp16", "ieee"),
        ("sm_100", "where", "fp16", "ieee"),
        ("sm_100", "cast", "fp16", "ieee"),
        ("sm_103", "acc", "fp32", "tf32"),
        *(("sm_100", "acc", "fp32", precision) for precision in ("tf32rn", "tf32x3", "bf16x3", "bf16x6")),
    ],
)
def test_through_our_dot_each_waits_for_the_one_before(compiler, target, form, type, precision):
    assert compiler(chaining.early_reads, target, form, type, precision) == 0


def test_a_loop_with_one_dot_keeps_its_machine_code(compiler):
    ours, bare = (compiler(chaining.machine_code, "sm_100", form) for form in ("single", "bare single"))
    assert ours == bare


@pytest.mark.parametrize("form", ["acc", "+=", "mixed"])
def test_the_steps_that_keep_them_apart_change_no_value(monkeypatch, tmp_path, form):
    # Here any matrix instruction counts as faulty, so that a GPU runs those steps too.
    plan = call.plan_dot
    monkeypatch.setattr(call, "plan_dot", lambda *given: replace(plan(*given), unchained=True))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    a, b = torch.randn(2, 64, 128, device=DEVICE).half()
    c = torch.empty(64, 64, device=DEVICE)
    chaining.two_dots[1,](a, b, c, 2, form, "ieee", 128)
    assert_matmul_close(c, a, b.T, precision="ieee")
