"""`--target`. Models of full size run here on "meta" tensors."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import dotwise
from dotwise.ops.attention import baselines
from dotwise.tools.bench import clock, steps
from dotwise.tools.bench.models import MODELS
from tests.support import setting

MEASURED = {
    model["name"]: model["figures"][-1]["speedup"]
    for run in json.loads((Path(__file__).parents[3] / "docs/measurements.json").read_text())["runs"].values()
    for model in run["report"]["models"]
    if "H100" in run["report"]["device"]
}
"""The gains on the card that `--target sm_90` predicts for."""


@pytest.mark.parametrize("name", MEASURED)
def test_the_predicted_gain_is_within_a_fifth_of_what_a_card_gave(reporting, monkeypatch, name):
    if package := MODELS[name].package:
        pytest.importorskip(package)
    if package == "transformers":
        # It would look at the values.
        monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
    # As on the PyTorch of those measurements.
    monkeypatch.setattr("dotwise.ops.attention.baselines.FUSES_MORE", False)
    with torch.device("meta"):
        program = MODELS[name].build(False)
    if name == "decoding":
        program = steps.Program(program.module, (program.inputs[0][:, :2],), program.forward)
    with clock.torch_set_to("highest"), reporting(target="sm_90") as report:
        steps._step(program, None)("dotwise")
    assert report().gain == pytest.approx(MEASURED[name], rel=0.2)


def routes(report):
    return {(kind.module, kind.route) for kind in report.rows}


def test_a_prediction_follows_pytorchs_flag_and_an_assignment(reporting):
    with torch.device("meta"):
        model, x = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(2))), torch.empty(8192, 8192)
    with reporting(target="sm_90") as report, dotwise.assign(model, {"1": "high"}):
        model(x).sum().backward()
    assert routes(report()) == {("0", "fp16x3"), ("1", "fp16x1")}
    with reporting("highest", target="sm_90") as report, setting("high"):
        model(x)
    assert report().gain < 1
    with reporting(target="sm_90") as report:
        model.half()(x.half())
        dotwise.disable()
        model.float()(x)
    assert (routes(report()), report().gain) == (
        {("0", "PyTorch"), ("1", "PyTorch")},
        pytest.approx(1, rel=0.01),
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_attention_counts_as_a_gpu_would_run_it_and_the_results_are_this_devices(reporting, mode):
    x = torch.randn(2, 4, 8, 16, requires_grad=True)

    def attend(heads):
        torch.manual_seed(0)
        with mode():
            y = functional.scaled_dot_product_attention(
                x, x[:, :heads], x[:, :heads], dropout_p=0.5, enable_gqa=True
            )
            return y, y.requires_grad and torch.autograd.grad(y.sum(), x)

    for heads, fused in ((4, True), (2, baselines.FUSES_MORE)):
        with reporting(target="sm_90") as report:
            found = attend(heads)
        torch.testing.assert_close(found, attend(heads), rtol=0, atol=0)
        passes = ["forward", "backward"] if mode is torch.enable_grad else ["forward"]
        rows = {(kind.direction, kind.route, "keys" in kind.shape) for kind in report().rows}
        assert rows == {(each, "PyTorch", fused) for each in passes}


@pytest.mark.parametrize("heads", [32, 8])
def test_large_attention_is_predicted_to_gain(reporting, heads):
    x = torch.empty(4, 32, 2048, 64, device="meta", requires_grad=True)
    with reporting(target="sm_90") as report:
        functional.scaled_dot_product_attention(
            x, x[:, :heads], x[:, :heads], enable_gqa=True
        ).sum().backward()
    assert {(kind.direction, kind.route) for kind in report().rows} == {
        ("forward", "fp16x3"),
        ("backward", "fp16x3"),
    }
    assert report().gain > 2.5


def test_a_prediction_sees_into_an_encoders_fast_path_and_passes_what_it_cannot_time(reporting):
    layer, x = nn.TransformerEncoderLayer(8, 2, 40, batch_first=True).eval(), torch.randn(2, 3, 8)
    with reporting(target="sm_90") as report, torch.no_grad():
        found = layer(x)
        torch.eye(3).to_sparse() @ x[0]
        x[0, :0] @ x[0].T
        torch.vmap(torch.mm)(x, x.mT)
    with torch.no_grad():
        assert torch.equal(found, layer(x))
    assert {"6x40x8", "6x8x40", "0x3x8", "2x3x3x8"} <= {kind.shape for kind in report().rows}
