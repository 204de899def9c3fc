"""The kernel's self-check."""

from dataclasses import replace

import pytest

pytest.importorskip("triton", minversion="3.6")

from dotwise.hardware import TARGETS, Gpu, devices
from dotwise.numerics.schemes import FP16X1, FP16X3
from dotwise.ops.recurrent.launches import Job
from dotwise.ops.recurrent.plan import make_plans
from dotwise.ops.recurrent.probe import make_probe
from dotwise.ops.recurrent.problem import Problem
from dotwise.runtime import selfcheck
from dotwise.runtime.fallback import KernelError


def job_for(device, cell, units, projection, backward):
    problem = Problem(cell, 9, 40, 360, 0, units, projection, 1, 2)
    target = devices.locate(device).target() or TARGETS["sm_90"]
    return Job(problem, next(make_plans(problem, backward, FP16X3, Gpu(target, 1), True)), (1, 1, 1))


def prove(probe, device):
    selfcheck._prove(probe, device.index if device.type == "cuda" else -1)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("cell", "units", "projection"), [("lstm", 32, 16), ("gru", 32, 0), ("gru", 34, 0), ("rnn_tanh", 33, 0)]
)
def test_a_probe_has_the_same_kernels_and_they_pass(kernels, cell, units, projection, backward):
    probe = make_probe(job := job_for(kernels, cell, units, projection, backward))
    assert probe.launches.binaries == job.launches().binaries
    prove(probe, kernels)


@pytest.mark.parametrize("backward", [False, True])
def test_the_kernel_that_holds_the_weight_passes_its_probe(kernels, backward):
    job = job_for(kernels, "lstm", 30, 0, backward)
    *_, plan = make_plans(job.problem, backward, FP16X3, Gpu(TARGETS["sm_90"], 1), False)
    probe = make_probe(job := replace(job, plan=plan))
    assert plan.is_resident
    assert probe.launches.binaries == job.launches().binaries
    prove(probe, kernels)


@pytest.mark.parametrize("backward", [False, True])
def test_a_kernel_that_loses_the_corrections_fails(kernels, backward):
    job = job_for(kernels, "rnn_relu", 32, 0, backward)
    coarse = make_probe(replace(job, plan=replace(job.plan, scheme=FP16X1))).launches
    with pytest.raises(KernelError, match="failed a self-check"):
        prove(make_probe(job)._replace(launches=coarse), kernels)
