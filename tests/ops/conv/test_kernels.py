"""Each tile of each kernel, forced, and the self-check of each."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")

from dotwise.hardware import TARGETS, devices
from dotwise.numerics.schemes import FP16X1
from dotwise.ops.conv import launches, parameters
from dotwise.ops.conv.plan import SHAPES
from dotwise.ops.conv.probe import make_probe
from dotwise.runtime import selfcheck
from dotwise.runtime.fallback import KernelError
from dotwise.runtime.launch import Launch
from dotwise.runtime.pipeline import for_one_shape
from tests.ops.conv.support import LAYOUTS, Layer, assert_right, plans_for
from tests.support import DEVICE, NAN, on_gpu

RAGGED = Layer((3, 144, 13, 11), 2 * 260, (3, 2), (2, 1), (1, 2), 1, 2)
SMALL = Layer((2, 68, 9, 7), 68, (3, 2), (2, 1))


def target(gluon):
    found = devices.locate(DEVICE).target() or TARGETS["sm_90"]
    if gluon and not found.has_wgmma:
        pytest.skip("needs Hopper")
    return found if gluon else found.without_gluon()


def run_plans(layer, tensors, scheme, gluon, number):
    """By each pass's plan of that number, into memory that starts out as NaN."""
    (input, weight, bias, grad), results = tensors, []
    operands = (input, weight, bias), (grad, weight, grad), (input, grad, grad)
    for problem, given, stride in zip(layer.problems(tensors), operands, (2, None, None), strict=True):
        plans, (shape, strides, _) = plans_for(problem, scheme, target(gluon)), problem.tensors[2]
        steps = launches.Job(problem, plans[number % len(plans)], stride).launches()
        results.append(input.new_empty_strided(shape, strides).fill_(NAN))
        for_one_shape(steps, input.get_device())(given, (), results[-1:])
    return results


def assert_tile_is_right(layer, tensors, scheme, gluon, number):
    """With windows and filters for the guard to redo."""
    tensors[0][1, 3, 4, 4], tensors[1][:, 3], tensors[3][1, :, 1:4, 2:7] = 1e15, 0, 0
    assert_right(run_plans(layer, tensors, scheme, gluon, number), layer, tensors, scheme)


@pytest.mark.parametrize("scheme", ["fp16x3", "fp16x1"])
@pytest.mark.parametrize(
    ("gluon", "number"),
    [(False, 0), (False, 1), *(on_gpu(True, each) for each in range(len(SHAPES[3])))],
)
def test_each_tile_is_within_the_bound_with_ragged_edges(kernels, monkeypatch, scheme, gluon, number):
    # Each program of a persistent kernel must take several tiles, as it does of a large problem.
    monkeypatch.setattr(Launch, "grid", lambda x, _: min(x.programs, 3) if x.programs_per_sm else x.programs)
    layer = RAGGED if kernels.type == "cuda" else SMALL
    assert_tile_is_right(layer, layer.draw(kernels), scheme, gluon, number)


@pytest.mark.parametrize("gluon", [False, on_gpu(True)])
def test_a_phase_that_no_tap_reaches_gets_zeros(kernels, gluon):
    layer = Layer((2, 8, 12, 13), 8, (1, 2), 3, 0)
    tensors = layer.draw(kernels)
    assert_right(run_plans(layer, tensors, "fp16x3", gluon, 0), layer, tensors)


def probed(layout, kind):
    problem = SMALL.problems(SMALL.draw(DEVICE, LAYOUTS[layout]))[kind]
    gluon = DEVICE.type == "cuda" and devices.describe_gpu(DEVICE).target.has_wgmma
    return launches.Job(problem, plans_for(problem, "fp16x3", target(gluon))[-1])


@pytest.fixture
def untrusted(kernels, monkeypatch):
    monkeypatch.setattr(selfcheck, "is_trusted", lambda device: False)
    monkeypatch.setattr(selfcheck, "_proven", set())
    return kernels.index if kernels.type == "cuda" else -1


@pytest.mark.parametrize(("layout", "kind"), [("first", 0), ("last", 1), ("last", 2)])
def test_the_kernels_prove_themselves_on_a_card_that_was_never_run(untrusted, layout, kind):
    job = probed(layout, kind)
    selfcheck.build(job.launches(), untrusted, lambda: make_probe(job))
    assert selfcheck._proven


@pytest.mark.parametrize("kind", [0, 2])
@pytest.mark.parametrize("fault", ["lost corrections", "no guard"])
def test_a_wrong_kernel_fails_its_self_check(untrusted, fault, kind):
    probe = make_probe(job := probed("first", kind))
    if fault == "no guard":
        broken = replace(
            probe.launches, steps=tuple(x for x in probe.launches.steps if "guard" not in x.name)
        )
    else:
        coarse = replace(job.plan, scheme=FP16X1)
        broken = make_probe(replace(job, plan=coarse)).launches
    with pytest.raises(KernelError, match="failed a self-check"):
        selfcheck._prove(probe._replace(launches=broken), untrusted)


def test_a_divisor_is_exact_at_the_ends_of_its_range():
    values = [1, 2, 3, 7, 57, 2**16 + 1, 2**30 - 1, 2**31 - 1, *torch.randint(1, 2**31, (200,)).tolist()]
    for value, by in zip(values, parameters.make_divisors(*values), strict=True):
        last = (2**31 - 1) // value * value
        for number in (0, value - 1, value, last - 1, last, 2**31 - 1):
            assert number * by.factor.value < 2**63
            assert number * by.factor.value >> by.shift.value == number // value
