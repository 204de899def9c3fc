"""Each kernel as a step, in the interpreter or on a GPU, and the self-check of each."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import linalg

pytest.importorskip("triton", minversion="3.6")

from dotwise.hardware import TARGETS, devices
from dotwise.numerics.bounds import U, relative_bound
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.linalg.pipeline import Kernels
from dotwise.ops.linalg.probe import make_probe
from dotwise.ops.linalg.steps import Steps
from dotwise.runtime import selfcheck
from dotwise.runtime.fallback import KernelError
from tests.ops.linalg.compiling import JOBS, jobs, plan_for
from tests.ops.linalg.support import assert_product, both, definite, spoiled, triangle, unpacked
from tests.support import DEVICE, NAN, on_gpu

INDEX = -1 if DEVICE.type == "cpu" else 0


def steps_for(gluon=False):
    target = devices.locate(DEVICE).target() or TARGETS["sm_90"]
    if gluon and not target.has_wgmma:
        pytest.skip("needs Hopper")
    plan = plan_for(target if gluon else target.without_gluon())
    return Kernels(plan, INDEX, 1)


@pytest.mark.parametrize("gluon", [False, on_gpu(True)])
@pytest.mark.parametrize("form", ["rows", "columns", "symmetric"])
def test_an_update_changes_its_block_alone_and_the_guard_sees_the_values_from_before(kernels, form, gluon):
    whole = torch.randn(1, 268, 268, device=kernels)
    whole = whole.mT if form == "columns" else whole + whole.mT if form == "symmetric" else whole
    # A huge value that meets a zero makes the rest of its row faint.
    whole[0, 128:, 5], whole[0, 5, 128:], whole[0, 260, 5] = 0, 0, 2.0**50
    before, c, a, b = whole.double(), whole[:, 128:, 128:], whole[:, 128:, :128], whole[:, :128, 128:]
    steps_for(gluon).update(c, a, None if form == "symmetric" else b)
    a, b, old = a.double(), (a.mT if form == "symmetric" else b).double(), before[:, 128:, 128:]
    size = a.abs() @ b.abs()
    assert (
        (c - (old - a @ b)).abs() <= relative_bound(FP16X3, 128) * size + 3 * U * (size + old.abs())
    ).all()
    assert form != "symmetric" or torch.equal(c, c.mT)
    c.copy_(old)
    assert torch.equal(whole.double(), before)


@pytest.mark.parametrize(("upper", "unit"), [(False, True), (True, False)])
def test_substitution_keeps_float32s_whole_range(kernels, upper, unit):
    t, b = triangle(kernels, 70, upper), torch.randn(70, 35, device=kernels)
    if not unit:
        t[3] *= 2.0**-130
        b[3] *= 2.0**-130
        t[:, 40] *= 2.0**126
    x = b.clone()
    steps_for().substitute(spoiled(t, upper, unit)[None], x[None], upper, unit)
    # The 40th row of x is near underflow, where a value is rounded to a multiple of 2^-149.
    t = (t.fill_diagonal_(1) if unit else t).double()
    assert ((t @ x.double() - b).abs() <= t.abs() @ (2 * U * x.double().abs() + 2.0**-149)).all()


@pytest.mark.parametrize("backwards", [False, True])
def test_swaps_are_made_in_turn(kernels, backwards):
    b, pivots = torch.randn(2, 6, 50, device=kernels).mT, torch.randint(1, 51, (2, 20), device=kernels).int()
    found, steps = b.clone(), steps_for()
    steps.swap(found, pivots, 7, backwards)
    Steps(steps.plan).swap(b, pivots, 7, backwards)
    assert torch.equal(found, b)


def test_a_pivot_outside_the_matrix_touches_no_other_memory(kernels):
    whole = torch.randn(1, 30, 4, device=kernels)
    before, pivots = whole.clone(), torch.tensor([[0, -3, 11, 15]], dtype=torch.int32, device=kernels)
    steps_for().swap(whole[:, 10:20], pivots, 0, False)
    assert torch.equal(whole, before)


def test_a_mirrored_copy_reads_one_triangle(kernels):
    a = definite(kernels, 150)
    found = torch.full_like(a, NAN).mT
    steps_for().copy(found[None], spoiled(a, False)[None], mirrored=True)
    assert torch.equal(found, a.tril() + a.tril(-1).mT)


def test_an_inverse_keeps_its_small_terms_beside_a_large_diagonal(kernels, request):
    """In a tensor core, which truncates as it adds, the diagonal would come out several roundings too low."""
    if kernels.type == "cpu":
        request.getfixturevalue("emulating")("sm_90")
    lower = torch.eye(256, device=kernels) + torch.randn(256, 256, device=kernels).tril() / 256
    ours, exact = both(torch.cholesky_inverse, lower)[0], torch.cholesky_inverse(lower.double())
    # Roundings to nearest cancel in the mean.
    assert (ours / exact - 1).diagonal().mean().abs() < U


def test_whole_factorisations_on_the_kernels(kernels, taken):
    a = definite(kernels, 256)
    lower = both(linalg.cholesky, a)[0]
    assert_product(a, lower, lower.mT)
    a = torch.randn(257, 266, device=kernels)
    assert_product(a, *unpacked(*both(linalg.lu_factor, a)[0]))
    assert len(taken) == 2


@pytest.mark.parametrize("size", [256, 257, 2050])
def test_a_probe_compiles_to_its_jobs_kernels(kernels, size):
    for job in jobs(steps_for().plan, size).values():
        assert make_probe(job).launches.binaries == job.launches().binaries


@pytest.mark.parametrize(
    ("name", "gluon"), [*((x, False) for x in JOBS), *(on_gpu(x, True) for x in JOBS[-2:])]
)
def test_each_job_passes_its_self_check(kernels, name, gluon):
    selfcheck._prove(make_probe(jobs(steps_for(gluon).plan)[name]), INDEX)


@pytest.mark.parametrize(
    ("name", "change"),
    [("copy", {"mirrored": True}), ("upper", {"unit": False}), ("swap", {"backwards": False})],
)
def test_a_wrong_kernel_fails_its_self_check(kernels, name, change):
    job = jobs(steps_for().plan)[name]
    probe = make_probe(job)._replace(launches=make_probe(job._replace(**change)).launches)
    with pytest.raises(KernelError, match="failed a self-check"):
        selfcheck._prove(probe, INDEX)


def test_as_does_an_update_that_keeps_nothing_for_its_guard(kernels):
    probe = make_probe(jobs(steps_for().plan)["update"])
    split, keep, *rest = probe.launches.steps
    # It copies from A in place of the block.
    keep = replace(keep, buffers=tuple(("a" if name == "bias" else name, x) for name, x in keep.buffers))
    with pytest.raises(KernelError, match="failed a self-check"):
        selfcheck._prove(
            probe._replace(launches=replace(probe.launches, steps=(split, keep, *rest))),
            INDEX,
        )


@pytest.mark.skipif(DEVICE.type == "cuda", reason="only the interpreter minds a sum that overflows")
def test_the_guard_reads_nothing_into_flags_that_no_kernel_has_written(kernels):
    program = """
import torch, dotwise
dotwise.enable("fp16x3")
assert torch.equal(torch.linalg.cholesky(torch.eye(256)), torch.eye(256))
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"MALLOC_PERTURB_": "165"}, check=True)
