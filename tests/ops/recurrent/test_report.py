"""Recurrent layers in the report, and under `--check`."""

import pytest
import torch
from torch import nn

import dotwise
from dotwise.ops.recurrent import pipeline


def train(device, dropout=0.0):
    layer = nn.GRU(8, 24, 2, dropout=dropout, bidirectional=True).to(device)
    with dotwise.report("fp16x3", check=True) as found:
        layer(torch.randn(3, 4, 8, device=device))[0].square().sum().backward()
    return found


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_each_pass_has_one_row_which_is_checked(device, dropout):
    found = train(device, dropout)
    rows = [x for x in found.as_dict()["rows"] if x["route"] == "fp16x3"]
    assert sorted((x["direction"], x["shape"], x["checked"]) for x in rows) == [
        (each, "GRU 3x4x8 by 4x24", 1) for each in ("backward", "forward")
    ]
    assert min(x["flops"] for x in rows) == 2 * 12 * 2 * 72 * (8 + 24 + 48 + 24)
    assert found.check == "passed"


@pytest.mark.parametrize("product", ["linear", "matmul"])
def test_a_pass_with_a_product_in_tf32_fails_the_check(kernels, monkeypatch, product):
    right = getattr(pipeline, product)
    monkeypatch.setattr(pipeline, product, lambda *x, precision: right(*x, precision="fp16x1"))
    assert train(kernels).check == "failed"


def test_tune_gives_a_layer_the_precision_that_its_tolerance_needs(cpu):
    model, x = nn.ModuleDict({"layer": nn.LSTM(64, 64)}), torch.randn(4, 8, 64)
    choices = "fp16x1", "fp16x3"
    found = dotwise.tune(model, lambda: model["layer"](x)[0], tolerance=1e-5, choices=choices)
    assert found["layer"] == "fp16x3"
