"""`tune` leaves the model as it found it, and keeps its result, whatever happens on the way."""

import io
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn

import dotwise
from tests.override.test_switch import in_force, registrations
from tests.tools.tune.test_api import tune

pytestmark = pytest.mark.usefixtures("cpu")

PACKAGE = str(Path(dotwise.__file__).parent)


def trained():
    """Return a model with gradients and a running mean, a run that changes both, and a copy of them."""
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4)
    model.register_buffer("positions", torch.arange(4.0).expand(3, 4))

    def run():
        (out := model(x)).square().sum().backward()
        return out

    def state():
        values = (*model.buffers(), *(each.grad for each in model.parameters()), torch.get_rng_state())
        hooks = [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules()]
        return [(each.tolist(), each.stride()) for each in values], hooks, in_force(), registrations()

    run()
    return model, run, state


def test_a_model_with_an_expanded_buffer_is_put_back():
    model, run, state = trained()
    before = state()
    assert tune(model, run, tolerance=1) == {"0": "fp16x1"}
    assert state() == before


class Interrupter:
    """Raises KeyboardInterrupt at one of the lines that `tune`, `assign` and the switch run."""

    FILES = tuple(f"{PACKAGE}/{each}" for each in ("tools/tune", "override/assignment", "override/switch"))

    def __init__(self, moment):
        self.lines, self.moment = count(), moment

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(self.FILES):
            return None
        # Python takes no interrupt between the end of a `with` block and the release of its lock.
        if (
            event == "line"
            and next(self.lines) >= self.moment
            and not dotwise.override.switch._lock._is_owned()
        ):
            raise KeyboardInterrupt
        return self


def test_an_interrupt_at_any_moment_leaves_everything_as_it_was():
    model, run, state = trained()
    del model.positions
    before, tracer = state(), sys.gettrace()

    def is_interrupted(interrupter):
        sys.settrace(interrupter)
        try:
            tune(model, run, tolerance=1)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(tracer)
        return False

    whole = Interrupter(float("inf"))
    assert not is_interrupted(whole)
    lines = next(whole.lines)
    for moment in range(0, lines, lines // 150):
        is_interrupted(Interrupter(moment))
        assert state() == before, moment
        assert torch._dynamo.eval_frame._stance.stance == "default"


def test_a_name_that_the_output_cannot_encode_is_spelt_out(monkeypatch):
    model, x = nn.ModuleDict({"核": nn.Linear(4, 4)}), torch.randn(8, 4)
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert tune(model, lambda: model["核"](x), tolerance=1) == {"核": "fp16x1"}
    assert b"\\u6838" in output.buffer.getvalue()


def test_the_result_survives_an_output_that_is_closed(monkeypatch):
    model, run, _ = trained()
    monkeypatch.setattr(sys, "stdout", output := io.StringIO())
    output.close()
    with pytest.warns(RuntimeWarning, match="cannot print its table"):
        assert tune(model, run, tolerance=1) == {"0": "fp16x1"}
