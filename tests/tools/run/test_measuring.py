"""The rows of a report that is measured."""

import inspect
import io
from functools import partial
from html.parser import HTMLParser
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import dotwise
from dotwise.hardware import devices
from dotwise.ops.gemm import aten
from dotwise.tools.run import clock, measuring, summary
from dotwise.tools.run.ledger import Kind, Ledger, Tally
from dotwise.tools.run.page import page
from dotwise.tools.run.report import Report
from dotwise.tools.run.request import Request
from dotwise.tools.run.summary import print_summary
from dotwise.tools.run.times import Times
from dotwise.tools.run.verdict import notes, verdict
from tests.support import DEVICE, setting


def printed(report, width=200):
    print_summary(report, Console(file=(file := io.StringIO()), width=width))
    return file.getvalue()


def test_each_kind_of_call_has_its_flops_its_route_and_its_errors(cpu, reporting):
    x, weight = torch.randn(2, 64, 64, device=DEVICE).unbind()
    with reporting("fp16x3", check=True) as report:
        for _ in range(5):
            x.clone().addmm_(x, weight, alpha=0.3)
        x.double()[:32] @ weight.double()
        x @ weight[0]
        torch.linalg.solve_triangular(x, weight[:, :3], upper=True)
    rows = report().grouped(lambda kind: (kind.shape, kind.direction, kind.route, kind.why))
    assert {key: tally.flops for key, tally in rows.items()} == {
        ("64x64x64", "forward", "fp16x3", next(x for x in rows if x[2] == "fp16x3")[3]): 5 * 2 * 64**3,
        (
            "32x64x64",
            "forward",
            "PyTorch",
            "only float32 and complex64 are routed, and this is torch.float64",
        ): 64**3,
        ("64x1x64", "forward", "PyTorch", "a product with a vector is bound by memory"): 2 * 64**2,
        (
            "triangular solve 64x3",
            "forward",
            "PyTorch",
            "a matrix of under 256 rows is too small to have a block for a product",
        ): 3 * 64**2,
    }
    whole = report().whole
    assert 0 < whole.error < whole.their_error < 64 * 2.0**-24
    assert "3 of the routed calls, all within the bound" in printed(report())


@pytest.mark.parametrize("target", [None, "sm_90"])
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_attention_is_counted_and_checked_and_keeps_its_results(cpu, reporting, dropout, target):
    x = torch.randn(1, 4, 24, 32, device=DEVICE, requires_grad=True)

    def step():
        torch.manual_seed(0)
        y = functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)
        return y, *torch.autograd.grad(y.sin().sum(), x), torch.rand(1, device=DEVICE)

    with reporting("fp16x3", check=True, target=target) as report:
        found = step()
    with dotwise.enabled("fp16x3"):
        torch.testing.assert_close(found, step(), rtol=0, atol=0)
    rows = report().grouped(lambda kind: (kind.shape, kind.direction, kind.route))
    assert {key: (tally.flops, tally.checked) for key, tally in rows.items()} == {
        ("1x4x24x32 by 24 keys", "forward", "fp16x3"): (4 * 4 * 24**2 * 32, 1),
        ("1x4x24x32 by 24 keys", "backward", "fp16x3"): (10 * 4 * 24**2 * 32, int(target is None)),
    }
    assert 0 < report().whole.share < 1


def test_attention_that_stays_pytorchs_has_its_reason(cpu, reporting):
    x, attend = torch.randn(1, 2, 8, 32, device=DEVICE), functional.scaled_dot_product_attention
    with reporting("fp16x3") as report:
        attend(*[x[None].double()] * 3)
        attend(*[x.new_ones(1, 1, 8, 264)] * 3)
        sdpa_kernel(SDPBackend.MATH)(attend)(x, x, x)
        with dotwise.enabled("bf16x3"):
            attend(x, x, x)
        with dotwise.enabled("fp16x3", ops=["matmul"]):
            attend(x, x, x)
    assert {(kind.route, kind.why) for kind in report().rows if "keys" in kind.shape} == {
        ("PyTorch", "unfused attention: only float32 is routed, and this is torch.float64"),
        ("PyTorch", "heads are of size 256 at most, not 264"),
        ("PyTorch", "unfused attention: the program has chosen PyTorch's kernel, as with sdpa_kernel"),
        ("PyTorch", "attention has the schemes fp16x3 and fp16x1, and not 'bf16x3'"),
        ("PyTorch", "ops leaves this operator out"),
    }


UNREACHED = {
    "eigendecomposition": torch.linalg.eigh,
    "FFT": lambda x: torch.fft.irfft(torch.fft.ifft(torch.fft.rfft(x))),
}


@pytest.mark.parametrize("target", [None, "sm_90"])
@pytest.mark.parametrize("why", UNREACHED)
def test_what_is_out_of_reach_is_named_and_keeps_its_results(reporting, why, target):
    x = torch.eye(4, device=DEVICE).expand(2, 4, 4) + 1
    with reporting(target=target) as report:
        found = UNREACHED[why](x)
    torch.testing.assert_close(found, UNREACHED[why](x), rtol=0, atol=0)
    assert {(kind.route, kind.why) for kind in report().rows} == {("out of reach", why)}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.wide = nn.Linear(4, width, bias=False)

    def forward(self, x):
        return self.wide(x)[:, :4]


class Net(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.blocks = nn.ModuleDict({name: Block(10 + place) for place, name in enumerate(names)})

    def forward(self, x):
        for block in self.blocks.values():
            x = checkpoint(block, x, use_reentrant=True)
        return x


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_a_row_has_its_module_or_its_line_in_both_passes(reporting, target):
    model, x = (
        nn.DataParallel(Net("a", "b").to(DEVICE), [0]),
        torch.randn(3, 4, device=DEVICE, requires_grad=True),
    )
    with reporting(target=target) as report:
        y, line = model(x) @ torch.ones(4, 20, device=DEVICE), inspect.currentframe().f_lineno
        y.sum().backward()

    def key(kind):
        return kind.model, kind.module or kind.source, kind.direction, max(map(int, kind.shape.split("x")))

    assert {place: tally.calls for place, tally in report().grouped(key).items()} == {
        ("Net", "blocks.a.wide", "forward", 10): 1,
        ("Net", "blocks.a.wide", "backward", 10): 3,
        ("Net", "blocks.b.wide", "forward", 11): 1,
        ("Net", "blocks.b.wide", "backward", 11): 3,
        (None, f"{__file__}:{line}", "forward", 20): 1,
        (None, f"{__file__}:{line}", "backward", 20): 1,
    }


@pytest.fixture
def ticking(monkeypatch):
    """A clock that moves only when it is told to."""
    state = SimpleNamespace(now=0)
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: state.now))
    return state


def test_the_gain_leaves_out_warming_up_and_the_reports_own_work(levels, reporting, ticking, monkeypatch):
    if levels.type != "cpu":
        pytest.skip("the GPU keeps its own time")

    def taking(first, later):
        def run(call, *_):
            ticking.now += later if next(calls) else first
            return call.a

        calls = count()
        return run

    monkeypatch.setattr(aten.AtenProduct, "run", taking(1000, 1))
    monkeypatch.setattr(aten.AtenProduct, "run_pytorch", taking(500, 4))
    monkeypatch.setattr(measuring, "_card", lambda device: "a card")
    with reporting("fp16x3") as report:
        for step in range(11):
            ticking.now += 2 if step > 1 else 300
            torch.ones(8, 8) @ torch.ones(8, 8)
    assert verdict(report())[1].startswith(
        f"Measured on a card: the steps run {64 / 31:.2f} times as fast as in plain float32, "
        "31.0 s in place of 64.0 s."
    )
    assert (
        notes(report())[1]
        == "Of the time, 35% was routed, 0% left to PyTorch, 0% out of reach and 65% other work."
    )
    assert "Set-up is left out of these figures: 298.0 s" in notes(report())[-1]


def test_a_first_shape_and_later_compiling_are_left_out_too(cpu, reporting, ticking, monkeypatch):
    compilations, run = SimpleNamespace(count=0), measuring.Original.__call__

    def taking_a_second(theirs):
        ticking.now += 1 if ticking.now else 100
        return run(theirs)

    monkeypatch.setattr(measuring.Original, "__call__", taking_a_second)
    monkeypatch.setattr(measuring, "count_compilations", lambda: compilations.count)
    with reporting() as report:
        for rows in range(1, 11):
            torch.ones(rows, 8) @ torch.ones(8, 8)
            compilations.count += rows == 5
            ticking.now += 50 if rows == 5 else 2
    assert (report().steps.seconds, report().as_json()["setup_seconds"]) == (10 + 8 * 2, 99 + 50)


def test_a_gpus_times_are_read_once_it_has_got_there_and_never_waited_for_before_the_end(monkeypatch):
    class Event:
        reached, numbers = -1, count()

        def __init__(self, enable_timing):
            self.number = next(Event.numbers)

        def record(self, stream):
            assert stream == torch.device("cuda:1")

        def query(self):
            return self.number <= Event.reached

        def synchronize(self):
            Event.reached = max(Event.reached, self.number)

        def elapsed_time(self, end):
            assert end.query()
            return 1000.0 * (end.number - self.number)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: device)
    timer, told = clock.Clock(), []
    marks = [timer.mark(torch.device(name)) for name in ("cpu", "cuda:1", "cpu", "cuda:1")]
    for end in (1, 2, 3):
        timer.between(marks[min(end - 1, 1)], marks[end], told.append)
    Event.reached = 1
    timer.collect()
    assert told == [1]
    timer.collect(wait=True)
    assert told == [1, 2]


@pytest.mark.gpu
@pytest.mark.timed
@pytest.mark.usefixtures("fast")
def test_on_a_gpu_the_measured_gain_is_near_the_predicted_one(reporting):
    a, gains = torch.randn(2, 4096, 4096, device=DEVICE), []
    for target in (None, "sm_90"):
        with reporting(target=target) as report:
            for _ in range(20):
                (a[0] @ a[1]).sin()
        gains.append(report().gain)
    assert gains[0] == pytest.approx(gains[1], rel=0.2)


@pytest.mark.gpu
def test_a_graph_is_still_captured(reporting):
    a = torch.randn(2, 4096, 4096, device=DEVICE)
    with reporting():
        a[0] @ a[1]
    with reporting(check=True), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        product = a[0] @ a[1]
    graph.replay()
    assert product.isfinite().all()


@pytest.mark.parametrize("target", [None, "sm_90"])
@pytest.mark.parametrize("failing", ["ops.gemm.aten.AtenProduct.judge", "tools.run.places.Places.find"])
def test_a_failure_of_the_reports_own_is_said_once_and_does_not_end_the_program(
    cpu, reporting, lenient, monkeypatch, capsys, failing, target
):
    def full(*_, **__):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(f"dotwise.{failing}", full)
    monkeypatch.setattr("dotwise.tools.run.aside._said", set())
    with reporting("fp16x3", check=True, target=target):
        assert (torch.ones(2, 2) @ torch.ones(2, 2) @ torch.ones(2, 2) == 4).all()
    said = "dotwise: the report is incomplete for some calls: OutOfMemoryError('no room')\n"
    assert capsys.readouterr().err == said


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
@pytest.mark.parametrize(
    "change",
    [
        *[getattr(torch.jit, "script", None)] * hasattr(torch.jit, "script"),
        partial(torch.compile, backend="aot_eager"),
    ],
)
def test_a_scripted_or_compiled_model_is_named_as_a_whole(reporting, change):
    model = change(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 6)))
    with reporting() as report:
        model(torch.ones(3, 4)).sum().backward()
    assert {kind.direction for kind in report().rows} == {"forward", "backward"}
    assert len({(kind.model, kind.module) for kind in report().rows}) == 1


def test_a_ledger_that_cannot_be_written_says_so_once(tmp_path, capsys):
    (tmp_path / "file").touch()
    ledger = Ledger(tmp_path / "file")
    for _ in range(2):
        with ledger.changing(Kind(*"abcdefgh")) as tally:
            tally.calls += 1
    assert capsys.readouterr().err.count("is left out from here on") == 1


def test_like_layers_share_a_line_of_a_long_table_and_a_narrow_one_has_its_reasons_below(
    reporting, monkeypatch
):
    # One layer that a busy machine holds up would leave the others too small a share to be listed.
    monkeypatch.setattr(summary, "LEAST_SHARE", 0)
    model = nn.Sequential(*(Block(10) for _ in range(31)))
    model(torch.randn(3, 4))
    with reporting() as report:
        model(torch.randn(3, 4))
    wide, narrow = (printed(report(), width).splitlines() for width in (200, 80))
    assert wide[4].split()[:5] == ["*.wide", "forward", "3x10x4", "31", "100.0%"]
    assert (wide[4].rstrip().endswith("on the CPU"), narrow[6]) == (
        True,
        "3x10x4: the tensors are on the CPU.",
    )
    assert wide[0].startswith(
        "Nothing could be made faster: no product ran on a CUDA or ROCm GPU. The target"
    )
    assert len(report().as_json()["rows"]) == 31


def test_names_stay_text_in_the_table_and_on_the_page(cpu, reporting):
    name, shown = '<script>[red]"&\x1b[2J\udc80', '<script>[red]"&\\x1b[2J\\udc80'
    with reporting("fp16x3", check=True) as report:
        Net(name)(torch.randn(3, 4, requires_grad=True))
    found = report()
    found.program = ["</title><img src=x>"]
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(page(found).encode().decode())
    assert {"svg", "rect", "circle", "table"} <= set(tags)
    assert not {"script", "img", "src", "href"} & set(tags)
    assert texts.count(f"blocks.{shown}.wide") == 3
    assert f"blocks.{shown}.wide" in printed(found)


def test_on_a_gpu_what_is_coarse_is_found_and_the_other_modes_are_estimated(cpu, reporting, monkeypatch):
    monkeypatch.setattr(measuring, "_card", lambda device: "a card")
    monkeypatch.setattr(measuring, "_gpu", lambda device: devices.usual_card("sm_90"))
    a, b = torch.randn(2, 1024, 1024)
    with setting("high"), reporting() as report:
        a @ b
        a @ b[0]
        functional.conv2d(torch.ones(1, 4, 4, 4), torch.ones(4, 4, 3, 3))
        functional.scaled_dot_product_attention(*torch.ones(3, 1, 2, 8, 16))
        torch.linalg.cholesky(torch.eye(4))
        torch.linalg.qr(torch.eye(4))
        a[:4].half() @ b[:4].T.half()
        with dotwise.enabled("fp16x3"):
            a[:64].bfloat16().float() @ b[:, :64].bfloat16().float()
    rows = {kind.shape: (kind, tally) for kind, tally in report().rows.items()}
    assert {shape: kind.coarse for shape, (kind, _) in rows.items() if kind.coarse} == {
        "1024x1024x1024": "cuBLAS",
        "1x4x4x4 by 4x4x3x3": "cuDNN's convolution",
    }
    square = rows["1024x1024x1024"][1]
    assert square.tf32_seconds == pytest.approx(square.seconds)
    assert square.float32_seconds > 3 * square.seconds
    assert [rows[each][0].dtype for each in ("4x4x1024", "64x64x1024")] == ["float16", "upcast"]
    assert "torch.mm(a, b, out_dtype=torch.float32)" in printed(report())


def test_the_other_work_is_broken_down_by_operator(reporting):
    model, x = (
        nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()),
        torch.randn(4, 8, requires_grad=True),
    )
    expected = torch.autograd.grad(model(x).sin().sum(), x)
    with reporting() as report:
        for _ in range(3):
            torch.testing.assert_close(torch.autograd.grad(model(x).sin().sum(), x), expected, rtol=0, atol=0)
    names = {"native_layer_norm", "native_layer_norm_backward", "gelu", "gelu_backward"}
    assert (set(report().as_json()["other_work"]), report().whole.calls) == (names, 6)
    assert "unnamed operators" in printed(report())


def test_short_times_are_those_that_were_held_and_long_ones_count_as_they_are():
    mean = clock.Mean()
    for seconds, is_held in ((9, True), (1e-5, True), (3e-4, False), (1, False), (3e-5, True)):
        mean.add(seconds, is_held)
    assert mean.seconds == pytest.approx((3 * 2e-5 + 1) / 4)


@pytest.mark.parametrize(("host", "gain"), [(0.5, 3), (1.5, 3 / 2), (4, 4 / 4.5)])
def test_a_step_takes_the_longer_of_its_hosts_time_and_its_gpus(host, gain):
    kind = Kind("8x8x8", "fp16x3", "", "forward", None, None, None, "a card")
    tally = Tally(2, 1, seconds=1, plain_seconds=3, plain_host_seconds=host, host_seconds=host + 0.5)
    assert Report([], Request(None, False, None), [[(kind, tally)]]).gain == pytest.approx(gain)


@pytest.mark.parametrize("host", [{"own": 17e-6}, {"own": 90e-6, "pytorch": 17e-6}])
def test_the_hosts_measured_time_is_corrected_for_the_report_and_dotwises_share_is_added_in_full(host):
    times = Times(host=host, added=60e-6)
    for _ in range(3):
        times.own.add(1e-3)
    assert times.host_seconds() == pytest.approx((90e-6, 30e-6))
