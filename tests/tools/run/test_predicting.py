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

RUNS = json.loads((Path(__file__).parents[3] / "docs/measurements.json").read_text())["runs"]
MEASURED = {
    model["name"]: model["figures"][-1]["speedup"]
    for model in RUNS["models"]["report"]["models"]
    # Routing tokens to experts needs values, and a prediction takes all of an upcast's products.
    if model["name"] not in ("experts", "upcast-head")
}
"""The large programs' gains on an H200, which is an sm_90."""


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


@pytest.mark.parametrize("device_type", ["cuda", "cpu", "meta"])
def test_a_loop_under_autocast_is_promised_nothing_but_for_a_part_that_leaves_it(reporting, device_type):
    with torch.device("meta"):
        layer, x = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True), torch.empty(8, 1024, 1024)
        head = nn.Linear(1024, 8192)
    for leaves in (False, True):
        with reporting(target="sm_90") as report:
            for _ in range(2):
                with torch.autocast(device_type, torch.bfloat16):
                    hidden = layer(x)
                    with torch.autocast(device_type, enabled=not leaves):
                        loss = head(hidden).sum()
                loss.backward()
        routed = {(kind.model, kind.direction) for kind in report().rows if kind.route != "PyTorch"}
        assert routed == ({("Linear", "forward"), ("Linear", "backward")} if leaves else set())
        assert report().gain > 1.3 if leaves else report().gain == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_counts_as_cudnns_and_keeps_its_results(reporting, kind, device):
    width = 1024 if device == "meta" else 8
    layer, x = (
        kind(width, width, 2, batch_first=True, device=device),
        torch.randn(width, 5, width, device=device),
    )
    with reporting(target="sm_90") as report:
        found = layer(x)
        found[1][0].sum().backward()
    flops = 2 * 5 * width * sum(each.numel() for each in layer.parameters() if each.ndim == 2)
    assert {(x.direction, x.route, x.coarse): y.flops for x, y in report().rows.items()} == {
        ("forward", "PyTorch", "cuDNN's recurrent layer"): flops,
        ("backward", "PyTorch", "cuDNN's recurrent layer"): 2 * flops,
    }
    assert report().gain <= 1
    torch.testing.assert_close(found, layer(x), rtol=0, atol=0)


def test_a_recurrent_layer_gains_with_tf32_off_and_not_under_autocast(reporting):
    layer, x, gains = nn.LSTM(1024, 1024, device="meta"), torch.randn(4, 1024, 1024, device="meta"), []
    for enabled in (False, True):
        with torch.backends.cudnn.flags(True, allow_tf32=False), reporting(target="sm_90") as report:  # noqa: SIM117
            with torch.autocast("cuda", enabled=enabled):
                layer(x)
        gains.append(report().gain)
    assert gains[0] > 1.5
    assert gains[1] <= 1


def test_a_packed_sequence_counts_its_own_steps(reporting):
    layer, packed = nn.GRU(4, 4), nn.utils.rnn.pack_sequence([torch.ones(5, 4), torch.ones(2, 4)])
    with reporting(target="sm_90") as report:
        layer(packed)
    assert report().whole.flops == 2 * 7 * 2 * 12 * 4


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flex_attention_counts_by_its_mask_and_is_coarse_only_in_tf32(reporting, device):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256, device=device)
    x = torch.randn(1, 2, 256, 16, device=device, requires_grad=True)
    for precision, flag, is_coarse in (
        (None, "highest", False),
        (None, "high", True),
        ("highest", "high", False),
    ):
        with setting(flag), reporting(precision, target="sm_90") as report:
            found = torch.compile(flex_attention)(x, x, x, block_mask=mask)
            found.sum().backward()
        flops = 4 * 2 * 256 * 256 * 16 * (1 if device == "meta" else 0.75)
        rows = {(x.direction, x.why, bool(x.coarse)): y.flops for x, y in report().rows.items()}
        assert rows == {
            ("forward", "FlexAttention", is_coarse): flops,
            ("backward", "FlexAttention", is_coarse): 2.5 * flops,
        }
    assert any("counts as dense" in each for each in report().unseen) == (device == "meta")
    torch.testing.assert_close(found, functional.scaled_dot_product_attention(x, x, x, is_causal=True))


def test_grouped_products_are_counted_in_both_passes(reporting):
    x, experts = torch.randn(24, 16, requires_grad=True), torch.randn(3, 16, 8, requires_grad=True)
    with reporting(target="sm_90") as report:
        torch._grouped_mm(x, experts, torch.tensor([8, 8, 24], dtype=torch.int32)).square().sum().backward()
    flops = {key: tally.flops for key, tally in report().grouped(lambda kind: kind.direction).items()}
    assert flops == {"forward": 2 * 24 * 16 * 8, "backward": 4 * 24 * 16 * 8}


def test_shapes_that_vary_cost_the_host_more_than_one_that_repeats(reporting):
    x, weight, gains = torch.empty(2100, 1024, device="meta"), torch.empty(1024, 1024, device="meta"), []
    for sizes in ([2050] * 50, range(2000, 2100, 2)):
        with reporting(target="sm_90") as report:
            for rows in sizes:
                x[:rows] @ weight
        gains.append(report().gain)
    assert gains[1] < 1 < gains[0]


def test_a_program_that_waits_for_its_host_is_not_told_to_use_dotwise():
    x = torch.empty(1280, 1280, device="meta")
    with dotwise.report(target="sm_90") as found:
        for _ in range(50):
            (x @ x.clone()).sin()[:8].cos()
    assert found.as_dict()["slow_host_gain"] < 1 < found.gain
    assert str(found).startswith("Time it before you use it")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_assigned_head_is_predicted_in_float32_under_autocast(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 16)).to(device)
    with dotwise.assign(model, {"1": "fp16x3"}), dotwise.report(target="sm_90") as found:
        with torch.autocast("cpu" if device == "cpu" else "cuda"):
            logits = model(torch.ones(4, 8, device=device))
        logits.sum().backward()
    dtypes = {(row["module"], row["dtype"]) for row in found.as_dict()["rows"]}
    assert dtypes == {("0", "bfloat16"), ("1", "float32")}


KERNELS = """
import sys, torch, triton
assert torch.cuda.get_device_capability() == (9, 0)
from tests.override.kernels import library
a, b = torch.randn(2, 32, 32, device=sys.argv[1])
for way in ("in a helper", "ieee", "tl_dot", "float16"):
    c = library.run(a, b, way, library.make_tuned())
    assert c.is_meta or torch.allclose(c, a @ b, atol=0.1)
"""


SCANS = """
import torch, triton, triton.language as tl

@triton.jit
def scan(x):
    tl.store(x + tl.arange(0, 4), tl.cumsum(tl.load(x + tl.arange(0, 4)), 0))

@triton.jit
def double(x):
    tl.store(x + tl.arange(0, 4), 2 * tl.load(x + tl.arange(0, 4)))

x = torch.eye(4) @ torch.ones(4, 4)
for kernel in (scan, double):
    kernel[1,](x)
assert x[0].tolist() == [2, 4, 6, 8]
"""


@pytest.mark.oldest_triton
@pytest.mark.compiles
def test_kernels_that_call_tritons_library_run_on_the_cpu_and_one_line_of_them_is_no_loop(python, kernels):
    status, _, errors = python("-m", "dotwise", "run", "--target", "sm_90", "job.py", source=SCANS)
    assert status == 0, errors
    assert "Set-up" not in errors
    errors = python(
        "-m", "dotwise", "run", "--target", "sm_90", "job.py", source=SCANS.replace("torch.eye(4) @", "")
    )[2]
    assert "its time goes to Triton kernels" in errors


@pytest.mark.oldest_triton
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("device", "precision"), [("cpu", None), ("cpu", "highest"), ("meta", "high"), ("meta", "highest")]
)
def test_triton_kernels_run_with_no_gpu_and_their_coarse_dots_are_listed(
    python, kernels, monkeypatch, tmp_path, device, precision
):
    library = Path(__file__).parents[2] / "override/kernels/library.py"
    monkeypatch.setenv("PYTHONPATH", str(library.parents[3]), prepend=":")
    options = ["--precision", precision] * bool(precision)
    command = ("-m", "dotwise", "run", *options, "--target", "sm_90", "--output", "r.json", "job.py", device)
    status, _, errors = python(*command, source=KERNELS)
    assert status == 0, errors
    saved, lines = json.loads((tmp_path / "r.json").read_text()), library.read_text().splitlines()
    found = {x["what"]: lines[int(x["source"].rpartition(":")[2]) - 1].strip() for x in saved["coarse"]}
    bare = {} if precision == "highest" else {"tl.dot": "return tl.dot(x, y)"}
    assert found == bare | {"tl_dot": 'total = tl_dot(x, y, "tf32", total)'}
    assert "Triton kernels are charged for their bytes alone" in errors
