"""A precision that is asked for holds, or is refused with the reason. It is never dropped."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

import dotwise
from tests.override.test_switch import SEEN, X

pytestmark = [
    pytest.mark.usefixtures("cpu"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")


def summing():
    layer = nn.Linear(2, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


class Parents(nn.Module):
    """Three of them share one layer."""

    def __init__(self):
        super().__init__()
        shared = nn.Sequential(summing())
        self.a, self.b, self.c = (nn.Sequential(shared) for _ in range(3))

    def forward(self, x):
        return self.a(x), self.b(x), self.c(x)


def seen(results):
    return [SEEN[each.item()] for each in results]


@pytest.mark.parametrize(
    "change", [lambda model: model, deepcopy, partial(torch.compile, backend="aot_eager")]
)
@pytest.mark.parametrize("third", ["ieee", None])
def test_a_shared_module_takes_the_precision_of_the_parent_that_calls_it(change, third):
    torch.compiler.reset()
    with dotwise.assign(model := Parents(), {"a": "tf32", "b": "tf32rn"} | ({"c": third} if third else {})):
        assert seen(change(model)(X)) == ["tf32", "tf32rn", None]


def test_a_shared_module_follows_its_caller_when_each_parent_is_assigned_by_itself():
    model = Parents()
    with dotwise.assign(model.a, {"": "tf32"}), dotwise.assign(model.b, {"": "tf32rn"}):
        assert seen(model(X)[:2]) == ["tf32", "tf32rn"]


def test_a_shared_module_that_is_named_keeps_that_precision_under_every_parent():
    with dotwise.assign(model := Parents(), {"a.0": "tf32", "b": "tf32rn"}):
        assert seen(model(X)) == ["tf32"] * 3


def listed():
    layer = summing()
    return nn.ModuleDict({"a": nn.ModuleList([layer]), "b": nn.ModuleList([layer])})


@pytest.mark.parametrize(
    ("make", "given", "words"),
    [
        (
            lambda: nn.TransformerEncoderLayer(4, 2, 4),
            {"*.out_proj": "tf32"},
            "'self_attn.out_proj'.*never calls",
        ),
        (Parents, {"a.0": "tf32", "b.0": "tf32rn"}, "'a.0'.*several names"),
        (listed, {"a": "tf32", "b": "tf32rn"}, "'a.0'.*several names"),
        (lambda: torch.export.export(nn.Sequential(summing()), (X,)).module(), {"0": "tf32"}, "traced graph"),
        pytest.param(
            lambda: nn.Sequential(torch.jit.script(nn.Sequential(summing()))),
            {"0.0": "tf32"},
            "'0.0'.*TorchScript",
            marks=needs_jit,
        ),
    ],
)
def test_a_module_that_no_hook_can_serve_is_refused_by_name(make, given, words):
    model = make()
    before = [len(each._forward_pre_hooks) for each in model.modules()]
    with pytest.raises(ValueError, match=words):
        dotwise.assign(model, given)
    assert [len(each._forward_pre_hooks) for each in model.modules()] == before


@needs_jit
def test_the_precision_around_such_a_module_holds_for_it():
    model = nn.Sequential(torch.jit.script(nn.Sequential(summing())))
    with dotwise.assign(model, {"0": "tf32", "0.0": "tf32"}):
        assert seen([model(X)]) == ["tf32"]


class Blocked(nn.Module):
    def __init__(self, precision):
        super().__init__()
        self.layer, self.precision = summing(), precision

    def forward(self, x):
        with dotwise.enabled(self.precision):
            return self.layer(x)


TRACERS = [
    pytest.param(torch.fx.symbolic_trace, id="fx"),
    pytest.param(lambda model: torch.export.export(model, (X,)).module(), id="export"),
    pytest.param(lambda model: torch.export.export(model, (X,), strict=True).module(), id="strict export"),
    pytest.param(lambda model: torch.jit.trace(model, X, check_trace=False), id="trace", marks=needs_jit),
]


@pytest.mark.parametrize("trace", TRACERS)
def test_a_graph_that_could_not_hold_a_named_precision_is_refused(trace):
    with pytest.raises(RuntimeError, match=r"cannot record the precision \\?'tf32\\?' of a dotwise\.enabled"):
        trace(Blocked("tf32"))
    with dotwise.assign(model := nn.Sequential(nn.Sequential(summing())), {"0": "tf32"}):  # noqa: SIM117
        with pytest.raises(RuntimeError, match=r"that dotwise\.assign gave"):
            trace(model)
    assert seen([model(X)]) == [None]


@pytest.mark.parametrize("trace", TRACERS)
def test_a_block_with_no_precision_is_traced_and_a_block_around_the_run_holds(trace):
    with dotwise.enabled("tf32rn"):
        traced = trace(Blocked(None))
    with dotwise.enabled("tf32"):
        assert seen([traced(X)]) == ["tf32"]
