"""Convolutions in the report of `dotwise run`."""

import pytest
import torch
from torch import nn

from dotwise.ops.conv import pipeline
from tests.support import DEVICE, on_gpu
from tests.tools.run.test_measuring import printed


def convolve(device, channels=64):
    layer = nn.Conv2d(channels, channels, 3, device=device)
    layer(torch.randn(2, channels, 8, 8, device=device, requires_grad=True)).square().sum().backward()


def test_both_passes_of_a_convolution_are_counted_and_checked(cpu, reporting):
    with reporting("fp16x3", check=True) as report:
        convolve(DEVICE)
    rows = report().grouped(lambda kind: (kind.shape, kind.direction, kind.route))
    flops = 2 * (2 * 64 * 36) * (64 * 9)
    assert {key: (x.flops, x.checked, 0 < x.share < 1) for key, x in rows.items()} == {
        ("2x64x8x8 by 64x64x3x3", "forward", "fp16x3"): (flops, 1, True),
        ("2x64x8x8 by 64x64x3x3", "backward", "fp16x3"): (2 * flops, 1, True),
    }


def test_a_convolution_outside_its_bound_fails_the_check(cpu, reporting, monkeypatch):
    run = pipeline._run_step
    monkeypatch.setattr(pipeline, "_run_step", lambda x, number, y: run(x, number, y) * (1 + number / 999))
    with reporting("fp16x3", check=True) as report:
        convolve(DEVICE)
    assert [kind.direction for kind in report().failures] == ["backward"]


@pytest.mark.parametrize("target", ["sm_90", on_gpu(None)])
@pytest.mark.parametrize("precision", [None, "high", "highest"])
def test_the_report_tells_of_convolutions_that_ran_in_tf32_unasked(reporting, target, precision):
    with reporting(precision, check=not target, target=target) as report:
        convolve("cpu" if target else DEVICE)
    said = "at TF32's precision" in printed(report())
    assert (said, report().failures) == (precision is None, [])
    assert not said or target or report().unasked.error > 1e-5
