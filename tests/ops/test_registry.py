"""An operator that gives its record, and is put on the list, is served by everything."""

import json
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import dotwise
from dotwise.cli import main
from dotwise.numerics.bounds import U
from dotwise.numerics.judge import Judge
from dotwise.numerics.schemes import IEEE, lookup
from dotwise.ops import base, policy
from dotwise.ops.explanation import explain_call
from dotwise.ops.registry import OPERATORS
from dotwise.override import switch
from dotwise.runtime.machine import Machine
from dotwise.tools.run.ledger import Ledger
from dotwise.tools.run.measuring import Measurer
from dotwise.tools.run.predicting import Predictor


class Rules(policy.Rules):
    def plans(self, scheme, gpu, named):
        return ["one pass"]

    def time(self, plan, gpu):
        return policy.Estimate(card=1, host=0)

    def baseline_time(self, gpu):
        return 3


@dataclass
class Trace(base.Call):
    """`torch.trace` in float64, which has one operand and no M, N or K."""

    x: torch.Tensor
    bound_relative_to = "the diagonal's magnitudes"
    label = property(lambda self: f"trace of {len(self.x)}")
    flops = property(lambda self: len(self.x))

    def __str__(self):
        return self.label

    def route(self, precision):
        return base.Route(lookup(precision), Machine("cpu", None), "reference", "it adds in float64", IEEE)

    def run(self, route):
        return self.x.diagonal().double().sum().float()

    def run_pytorch(self):
        return self.x.diagonal().sum()

    def judge(self, quick):
        exact = self.x.diagonal().double().sum()
        return Judge(exact, self.x.diagonal().double().abs().sum(), exact * 0, exact.isfinite(), lambda x: x)

    def bound(self, route):
        return U

    def route_on(self, precision, gpu):
        level, machine = lookup(precision or "highest"), Machine("cuda", gpu)
        choice = policy.choose(Rules(is_small=False), level, machine)
        return base.Route(level, machine, *choice[1:], (choice,))


X = torch.tensor([2.0**24, 1, 1, -(2.0**24)]).diag()


@pytest.fixture(autouse=True)
def _listed():
    contenders = [
        base.Contender("PyTorch float32", lambda x: Trace(x).run_pytorch),
        base.Contender("dotwise", lambda x: partial(Trace(x).run, None)),
    ]
    suites = {"traces": lambda: [base.Case("four", lambda device: (X,))]}
    benchmark = base.Benchmark(Trace, suites, lambda *_: contenders)
    OPERATORS.append(
        base.Operator("trace", {"trace": base.Taken(Trace, lambda x: False)}, benchmark=benchmark)
    )
    yield
    OPERATORS.pop()


def test_the_drop_in_takes_it_and_the_report_counts_and_checks_it(tmp_path):
    switch.watch(Measurer(ledger := Ledger(tmp_path), check=True))
    try:
        with dotwise.enabled("fp16x3"):
            assert torch.trace(X) == 2
    finally:
        switch.watch(None)
    ((kind, tally),) = ledger.rows.items()
    assert kind[:3] == ("trace of 4", "ieee", "it adds in float64")
    assert (tally.calls, tally.flops, tally.checked, tally.share) == (1, 4, 1, 0)


def test_a_prediction_follows_from_its_rules(tmp_path):
    (predictor := Predictor(ledger := Ledger(tmp_path), "sm_90", check=False)).begin()
    try:
        with dotwise.enabled():
            torch.trace(X)
    finally:
        predictor.end()
    ((kind, tally),) = ledger.rows.items()
    assert (kind.shape, round(tally.seconds), round(tally.plain_seconds)) == ("trace of 4", 1, 3)


def test_explain_prints_it():
    lines = str(explain_call(Trace(X), "highest")).splitlines()
    assert (lines[0], lines[-1]) == (
        "trace of 4",
        "  bound      1 * 2^-24 * the diagonal's magnitudes for each element",
    )


def test_the_benchmark_runs_its_suite(capsys, monkeypatch):
    monkeypatch.setattr("dotwise.tools.bench.clock.BURST", 1e-4)
    with pytest.raises(SystemExit):
        main(["bench", "--suite", "traces", "--format", "json"])
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert (case["name"], case["a_shape"], case["route"], case["figures"][1]["error"]) == (
        "four",
        [4, 4],
        "ieee",
        0,
    )
