"""`dotwise calibrate`: its checks, its fit, and what the command makes of them."""

import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from dotwise.cli import main
from dotwise.hardware import TARGETS, Gpu, calibration, devices, toolchain
from dotwise.hardware.rates import of_card
from dotwise.numerics.schemes import FP16X3
from dotwise.ops import policy
from dotwise.ops.gemm import cost, pipeline
from dotwise.ops.gemm.problem import describe
from dotwise.ops.gemm.rules import rules_for
from dotwise.ops.registry import OPERATORS
from dotwise.runtime.fallback import Failure, KernelError
from dotwise.runtime.machine import Machine
from dotwise.runtime.shapes import Strided
from dotwise.tools.bench import clock
from dotwise.tools.calibrate import checking, fitting, timing
from tests.machines import forget, nvidia
from tests.support import DEVICE

CARDS = {
    "like an A100": of_card(19, 110, 250, 1.7, 108, "recorded"),
    "like an RTX 4090": of_card(55, 80, 160, 0.9, 128, "recorded"),
    "faster than an H100": of_card(70, 800, 1400, 6.5, 148, "recorded"),
}


def modelled(rates, shape, noise=lambda: 1):
    """The times of a card that follows the cost model."""
    (m, n, k), count = shape, rates.sms
    problem = describe(Strided((m, k), (k, 1)), Strided((k, n), (1, k)))
    machine = Machine("cuda:0", Gpu(replace(TARGETS["sm_90"], rates=rates), count))
    plans = [
        (x, cost.plan_time(problem, x, rates, count))
        for x in policy.rank(rules_for(problem), FP16X3, machine)[:2]
    ]
    theirs = (cost.torch_time(problem, rates, count, tf32) * noise() for tf32 in (False, True))
    return timing.Timing(problem, *theirs, {plan: seconds * noise() for plan, seconds in plans})


@pytest.mark.parametrize("card", CARDS)
def test_the_fit_finds_the_rates_behind_noisy_times(card):
    rates, draw = CARDS[card], random.Random(0)
    timings = [modelled(rates, x, lambda: draw.uniform(0.98, 1.02)) for x in timing.SHAPES * 2]
    found = calibration.figures(fitting.fit(timings, rates.sms))
    # Fixed costs take up to half of a time, so a rate may be off by twice the noise.
    assert found == pytest.approx(calibration.figures(rates), rel=0.04)


def test_the_fit_takes_pytorch_at_its_best():
    rates = CARDS["like an A100"]
    timings = [modelled(rates, x) for x in timing.SHAPES]
    timings += [each._replace(float32=2 * each.float32) for each in timings] * 2
    assert fitting.fit(timings, rates.sms).fp32 == pytest.approx(rates.fp32, rel=0.01)


@pytest.mark.parametrize("operator", [x for x in OPERATORS if x.taken], ids=lambda each: each.name)
def test_each_operators_trials_pass(kernels, operator):
    trials = operator.trials(kernels)
    # The interpreter is slow, and the others differ only in their plans.
    verdicts = list(checking.check(trials if kernels.type == "cuda" else trials[1:2] + trials[-1:]))
    assert [each.fault for each in verdicts] == [None] * len(verdicts)
    assert len({name for each in verdicts for name in each.kernels}) > 3


def test_a_kernel_that_is_a_little_wrong_is_named(kernels, monkeypatch):
    run = pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda *given, **options: run(*given, **options) * (1 + 2.0**-12))
    (verdict,) = checking.check(checking.find_trials(kernels)[1:2])
    assert "times the allowed error, with both operands split beforehand" in verdict.fault


def test_trials_run_side_by_side_and_their_verdicts_keep_their_order():
    meeting = threading.Barrier(2, timeout=20)

    def trial(name):
        def run(_):
            meeting.wait()
            raise KernelError(Failure(frozenset([name]), "failed"))

        return lambda: (SimpleNamespace(judge=lambda quick: SimpleNamespace(errors=None), run=run), None)

    names = [str(each) for each in range(2 * checking.AHEAD)]
    assert [x.fault for x in checking.check(list(map(trial, names)))] == [f"{x} failed" for x in names]


@pytest.mark.gpu
def test_nothing_is_left_to_compile_while_products_are_timed(monkeypatch):
    pair = next(timing.operands((520, 392, 2048), DEVICE))
    timing.compile_for([pair])
    monkeypatch.setattr(clock, "BURST", 1e-4)
    monkeypatch.setattr("dotwise.runtime.compiling._start", None)
    assert len(timing.time_product(*pair).plans) == timing.PLANS


def test_a_timing_has_the_plans_that_a_level_would_choose_among(kernels, monkeypatch):
    monkeypatch.setattr(clock, "BURST", 1e-4)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    found = timing.time_product(*next(timing.operands((16, 16, 16), kernels)))
    assert [plan.scheme for plan in found.plans] == [FP16X3] * 2
    assert min(found.float32, found.tf32, *found.plans.values()) > 0


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(*arguments):
        forget()
        with pytest.raises(SystemExit) as exit:
            main(list(arguments))
        return exit.value.code, *capsys.readouterr()

    yield run
    forget()


@pytest.fixture
def mocked(machine, monkeypatch):
    """An L40S whose kernels give those verdicts, and whose times follow those rates."""

    def install(rates, fault=None):
        machine(cuda=[nvidia(8, 9)])
        monkeypatch.setattr(toolchain, "interpreting", bool)
        monkeypatch.setattr(checking, "find_trials", lambda _: [None])
        monkeypatch.setattr(checking, "check", lambda _: [checking.Verdict(frozenset("ab"), fault)])
        monkeypatch.setattr(timing, "operands", lambda shape, _: [(replace(rates, sms=7), shape)])
        monkeypatch.setattr(timing, "compile_for", list)
        monkeypatch.setattr(timing, "time_product", modelled)

    return install


@pytest.mark.parametrize(("card", "pays"), [("like an A100", True), ("like an RTX 4090", False)])
def test_info_then_says_which_rates_are_in_force_and_how_to_drop_them(command, mocked, card, pays):
    mocked(CARDS[card])
    assert "`dotwise calibrate` finds out" in command("info")[1]
    status, output, _ = command("calibrate")
    (path,) = calibration.folder().iterdir()
    assert (status, "does not pay" not in output, f"delete {path}" in output) == (0, pays, True)
    assert f"delete {path}" in command("info")[1]
    assert bool(devices.describe_gpu(torch.device("cuda:0")).target.rates) == pays


def test_a_failed_check_saves_nothing(command, mocked):
    mocked(CARDS["like an A100"], "a kernel is wrong")
    status, _, errors = command("calibrate")
    assert (status, "a kernel is wrong" in errors, calibration.folder().exists()) == (1, True, False)


def test_a_folder_that_cannot_be_made_is_named_after_the_rates_are_shown(command, mocked):
    mocked(CARDS["like an A100"])
    calibration.folder().touch()
    status, output, errors = command("calibrate")
    assert (status, "fp16_tflops" in output, f"cannot save to {calibration.folder()}" in errors) == (
        2,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("cards", "device", "words"),
    [
        ([], "cuda:0", "not a GPU"),
        ([nvidia(9, 0)], "cuda:1", "not a GPU"),
        ([nvidia(9, 0)], "sm_90", "not a GPU"),
        ([nvidia(9, 0)], "gpu", "unknown device"),
        ([nvidia(7, 5)], "cuda", "no tensor cores"),
    ],
)
def test_a_device_that_it_cannot_calibrate_gets_one_line(command, machine, monkeypatch, cards, device, words):
    machine(cuda=cards)
    monkeypatch.setattr(toolchain, "interpreting", bool)
    status, output, errors = command("calibrate", device)
    assert (status, output, words in errors, errors.count("\n")) == (2, "", True, 1)


@pytest.mark.gpu
@pytest.mark.timed
def test_on_a_card_with_measured_rates_it_finds_about_those(command):
    built_in = devices.describe_gpu(DEVICE).target.rates
    if not built_in or built_in.evidence != "recorded":
        pytest.skip("needs a card whose rates the table has measured")
    assert command("calibrate")[0] == 0
    forget()
    found = devices.describe_gpu(DEVICE).rates
    assert (found.fp32, found.fp16) == pytest.approx((built_in.fp32, built_in.fp16), rel=0.1)
