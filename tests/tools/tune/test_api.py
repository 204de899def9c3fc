"""`tune`, with schemes on the CPU."""

import json
import random
import re
import runpy
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import dotwise
from dotwise.override import switch
from tests.support import DEVICE

pytestmark = [
    pytest.mark.usefixtures("cpu"),
]

tune = partial(dotwise.tune, choices=("fp16x1", "fp16x3"))


class Waves(nn.Linear):
    """Sensitive: it takes the sine of large angles."""

    def forward(self, x):
        return super().forward(1000 * x).sin()


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh() / 8


def network(depth=3):
    return nn.Sequential(Waves(16, 16), *(Residual(16, 16) for _ in range(depth))), torch.randn(32, 16)


def distance(found, finest):
    return ((found - finest).norm() / finest.norm()).item()


def test_tune_keeps_the_sensitive_module_fine_and_says_why(capsys):
    model, x = network()
    found = tune(model, lambda: model(x), tolerance=1e-3, choices=["fp16x3", "fp16x1"])
    assert (
        found == json.loads(json.dumps(found)) == {"0": "fp16x3", "1": "fp16x1", "2": "fp16x1", "3": "fp16x1"}
    )
    with dotwise.enabled("fp16x3"):
        finest = model(x)
    with dotwise.assign(model, found):
        moved = distance(model(x), finest)
    with dotwise.assign(model, {"": "fp16x3", "0": "fp16x1"}):
        effect = distance(model(x), finest)
    printed = " ".join(capsys.readouterr().out.split())
    assert 0 < moved < 1e-3 < effect
    assert f" 0 25.0% {effect:.1e} fp16x3 1 25.0% " in printed
    assert f"a distance of {moved:.1e} from 'fp16x3', within 0.001, for 50% of its time" in printed
    assert (switch._installed, any(each._forward_hooks for each in model.modules())) == ({}, False)


class Outer(nn.Module):
    """It multiplies itself, and holds a layer that loses a small term in 16 bits."""

    def __init__(self):
        super().__init__()
        self.harmless, self.sensitive = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
        self.harmless.weight.data, self.sensitive.weight.data = torch.eye(2), torch.tensor([[1.0, 0], [1, 1]])

    def forward(self, x):
        return self.sensitive(self.harmless(x) @ torch.eye(2, dtype=x.dtype)).float().softmax(-1)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("tolerance", "expected"), [(1e-4, {"sensitive": "highest"}), (0.1, {})])
def test_in_16_bits_tune_names_only_the_modules_that_need_float32(capsys, autocast, tolerance, expected):
    dtype = torch.float32 if autocast else torch.bfloat16
    model, x = Outer().to(dtype), torch.tensor([[16, 2**-5]], dtype=dtype)
    with torch.autocast("cpu", enabled=autocast):
        assert dotwise.tune(model, lambda: model(x), tolerance=tolerance) == expected
    assert re.search(r"harmless .* 16 bits", capsys.readouterr().out)


def test_a_large_model_takes_far_fewer_runs_than_it_has_modules():
    (model, x), runs = network(63), []
    found = tune(model, lambda: runs.append(1) or model(x), tolerance=2e-3)
    assert ([name for name, each in found.items() if each == "fp16x3"], len(found)) == (["0"], 64)
    assert len(runs) <= 16


def test_the_backward_pass_counts_and_each_tensor_is_held_to_the_tolerance():
    class Cancelling(nn.Linear):
        """Its forward pass is exact, and its input's gradient is a small difference of large terms."""

        def forward(self, x):
            return super().forward(0 * x + (x - x.detach()))

    @dataclass
    class Result:
        energy: torch.Tensor
        forces: torch.Tensor

    model, x = nn.Sequential(Cancelling(16, 2)), torch.randn(4, 16, requires_grad=True)
    model[0].weight.data[1] = 1e-3 - model[0].weight.data[0]

    def run():
        energy = model(x).sum()
        return {"result": Result(1e9 + energy, *torch.autograd.grad(energy, x)), "step": torch.tensor(1)}

    assert tune(model, lambda: model(x), tolerance=1e-3) == {"0": "fp16x1"}
    assert tune(model, run, tolerance=1e-3) == {"0": "fp16x3"}


def random_states():
    return random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("fails", [False, True])
def test_weights_buffers_gradients_and_random_state_stay_as_they_were(fails):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8)).eval()
    model[0](torch.randn(4, 8)).sum().backward()
    grad, optimiser, calls = model[0].weight.grad, torch.optim.SGD(model[:2].parameters(), 0.1), []
    pending = model[3](torch.randn(4, 8, requires_grad=True)).sum()
    before, randoms = deepcopy((model.state_dict(), grad)), random_states()

    def run():
        model.train()(torch.randn(16, 8) * random.random() + numpy.random.rand()).square().sum().backward()
        optimiser.step()
        model[1].running_mean = model[1].running_mean + 1
        if calls.append(1) or (fails and len(calls) == 3):
            raise KeyboardInterrupt
        return model[3].weight.grad

    if fails:
        with pytest.raises(KeyboardInterrupt):
            tune(model, run, tolerance=0.1)
    else:
        assert set(tune(model, run, tolerance=0.1).values()) == {"fp16x1"}
    torch.testing.assert_close((model.state_dict(), grad), before, rtol=0, atol=0)
    assert (model[0].weight.grad is grad, model[3].weight.grad, model.training) == (True, None, False)
    assert (random_states(), switch._installed) == (randoms, {})
    pending.backward()


def test_a_cache_that_grows_stays_whole_and_a_lazy_model_is_refused():
    class Cached(nn.Linear):
        length = 0

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table = len(x), torch.ones_like(x)
            return super().forward(x * self.table)

    (model := Cached(4, 4)).register_buffer("table", torch.ones(0, 4), persistent=False)
    assert tune(model, lambda: model(torch.ones(3, 4)), tolerance=1) == {"": "fp16x1"}
    with pytest.raises(ValueError, match="call it once before tuning"):
        tune(nn.LazyLinear(4), print, tolerance=1)


def test_tolerance_0_gives_the_finest_choice_even_where_the_others_are_exact():
    model, _ = network()
    assert set(tune(model, lambda: model[1](torch.zeros(2, 16)), tolerance=0).values()) == {"fp16x3"}


def test_levels_on_a_cpu_are_not_taken_to_be_harmless():
    model, x = network()
    with pytest.warns(
        UserWarning, match="no module would be faster here than at 'highest'; on a CPU, use schemes"
    ):
        assert set(dotwise.tune(model, lambda: model(x), tolerance=1).values()) == {"highest"}


def test_masked_logits_do_not_hide_the_rest():
    model, x = network(0)
    assert tune(model, lambda: model(x).masked_fill(x > 1, -torch.inf), tolerance=1e-3) == {"0": "fp16x3"}


def drifting(model, x):
    return model(x.add_(1))


@pytest.mark.parametrize(
    ("run", "options", "error", "words"),
    [
        (lambda model, x: None, {}, TypeError, "returned no float tensor, but None"),
        (lambda model, x: model(x).argmax(), {}, TypeError, "no float tensor, but one of torch.int64"),
        (lambda model, x: model(x).sum().item(), {}, TypeError, "no float tensor, but a float"),
        (lambda model, x: model(x) / 0, {}, ValueError, "nothing but Inf and NaN"),
        (
            lambda model, x: x @ x.T,
            {},
            ValueError,
            "no matrix product that dotwise takes in a call of this Sequential",
        ),
        (drifting, {}, ValueError, r"differs between two calls by \S+, more than the tolerance of 0.001"),
        (drifting, {"tolerance": -1}, ValueError, "tolerance must be a number from 0 up"),
        (drifting, {"tolerance": float("nan")}, ValueError, "not nan"),
        (drifting, {"tolerance": "1e-3"}, TypeError, "not '1e-3'"),
        (drifting, {"choices": "high"}, ValueError, "choices must be some precisions"),
        (drifting, {"choices": ()}, ValueError, "choices must be some precisions"),
        (drifting, {"choices": ("high", "best")}, ValueError, "unknown precision 'best'"),
    ],
)
def test_what_cannot_be_tuned_is_an_error_that_says_why(run, options, error, words):
    model, x = network()
    with pytest.raises(error, match=words):
        tune(model, partial(run, model, x), **{"tolerance": 1e-3} | options)


def test_names_stay_text(capsys):
    model = nn.ModuleDict({"[/]*\x1b": nn.Linear(4, 4), "[/]x\x1b": nn.Linear(4, 4)})
    assert tune(model, lambda: model["[/]*\x1b"](torch.ones(2, 4)), tolerance=1) == {"[/]*\x1b": "fp16x1"}
    assert "[/]*\\x1b" in capsys.readouterr().out


@pytest.mark.parametrize(("example", "sensitive"), [("fourier", "features"), ("llama", "rotary")])
def test_the_examples_have_under_a_tenth_of_tf32s_error(example, sensitive, capsys, monkeypatch):
    if DEVICE.type == "cuda":
        pytest.skip("takes the whole GPU")
    monkeypatch.syspath_prepend(examples := Path(__file__).parents[3] / "examples")
    runpy.run_path(str(examples / f"tune_{example}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    errors = dict(re.findall(r"^(TF32|tuned) .*error (\S+)", printed, re.MULTILINE))
    assert re.search(rf"^ {sensitive} .* fp16x3", printed, re.MULTILINE)
    assert float(errors["tuned"]) < float(errors["TF32"]) / 10


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_model_with_a_scripted_child_has_the_rest_tuned(cpu):
    scripted = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    model, x = nn.Sequential(nn.Linear(8, 8), scripted, nn.Linear(8, 8)), torch.randn(4, 8)
    found = dotwise.tune(model, lambda: model(x), tolerance=1, choices=("tf32rn", "fp16x3"))
    assert (found["0"], found["2"], "1.0" in found) == ("tf32rn", "tf32rn", False)
    dotwise.assign(model, found).remove()
