"""The last resort of a layer that must not run in TF32. A CPU stands in for a card with TF32."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import dotwise
from dotwise.ops.recurrent import float64, whole
from tests.ops.recurrent.support import LAYERS, with_gradients
from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("error:.*single contiguous chunk", "ignore:LSTM with projections")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def precision(request, monkeypatch):
    """Gives a precision that installs the hooks on that device, which is the default one meanwhile."""
    monkeypatch.setattr(whole, "_route_and_run", lambda *_: None)
    if request.param == "cpu":
        monkeypatch.setattr(float64, "would_use_tf32", lambda *_: True)
    elif not dotwise.is_tf32_supported(DEVICE):
        pytest.skip("this card has no TF32")
    with torch.device(request.param):
        yield "fp16x3" if request.param == "cpu" else "highest"


def assert_rounded_once(found, exact):
    """Float64's own error is far below the one rounding, also where the terms of a sum cancel."""
    assert {x.dtype for x in found} == {torch.float32}
    found = tree_map_only(torch.Tensor, torch.Tensor.double, found)
    torch.testing.assert_close(found, exact, rtol=2**-24, atol=2**-40)


@pytest.mark.parametrize("form", ["batched", "unbatched", "packed"])
@pytest.mark.parametrize("kind", LAYERS)
def test_results_and_gradients_are_those_of_float64_rounded_once(precision, kind, form):
    layer, x = LAYERS[kind](), torch.randn(5, 5, 24)
    exact = with_gradients(deepcopy(layer).double(), x.double(), form)
    flag = torch.backends.cudnn.rnn.fp32_precision
    with dotwise.enabled(precision, ops=["recurrent"]):
        found = with_gradients(layer, x, form)
        with torch.inference_mode():
            inferred = layer(x)[0]
    assert_rounded_once(found, exact)
    assert form != "batched" or torch.equal(inferred, found[0])
    assert torch.backends.cudnn.rnn.fp32_precision == flag == "tf32"


@pytest.mark.parametrize("way", ["assigned", "checkpoint", "compiled"])
def test_the_precision_holds_in_an_assigned_module_a_checkpoint_and_compiled_code(precision, way):
    layer, x = LAYERS["LSTM"](), torch.randn(5, 5, 24)
    exact = with_gradients(deepcopy(layer).double(), x.double(), "batched")
    call = {
        "assigned": layer,
        "checkpoint": lambda x: checkpoint(layer, x, use_reentrant=False),
        "compiled": torch.compile(lambda x: layer(x), backend="aot_eager"),
    }[way]
    with dotwise.assign(layer, {"": precision}) if way == "assigned" else dotwise.enabled(precision):
        assert_rounded_once(with_gradients(layer, x, "batched", call), exact)


@pytest.mark.parametrize(
    ("named", "ops"), [(None, None), ("high", None), ("fp16x1", ["recurrent"]), ("highest", ["linalg"])]
)
def test_a_layer_keeps_pytorchs_bits_unless_a_finer_precision_covers_it(precision, named, ops):
    layer, x = LAYERS["LSTM"](), torch.randn(5, 5, 24)
    expected = layer(x)
    with dotwise.enabled(precision), dotwise.enabled(named, ops=ops):
        torch.testing.assert_close(layer(x), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["flag", "autocast"])
def test_a_layer_that_would_not_run_in_tf32_keeps_pytorchs_bits(monkeypatch, change):
    layer, x = LAYERS["LSTM"]().cuda(), torch.randn(5, 5, 24, device="cuda")
    if change == "flag":
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    with torch.autocast("cuda") if change == "autocast" else nullcontext():
        expected = layer(x)
        with dotwise.enabled("highest"):
            torch.testing.assert_close(layer(x), expected, rtol=0, atol=0)


def test_a_wrong_call_gets_pytorchs_error(precision):
    layer, x = LAYERS["GRU"](), torch.randn(5, 5, 24)
    with dotwise.enabled(precision), pytest.raises(RuntimeError, match="type"):
        layer(x, torch.zeros(2, 5, 32, dtype=torch.float64))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_layer_that_is_exported_under_the_hooks_keeps_its_results_and_its_precision(precision):
    layer, x = LAYERS["GRU"](), torch.randn(5, 5, 24)
    with dotwise.enabled(precision, ops=["recurrent"]):
        exported = torch.export.export(layer, (x,)).module()
        torch.testing.assert_close(exported(x), layer(x), rtol=0, atol=0)


def test_weights_that_share_a_buffer_keep_their_places_and_gaps_and_get_their_gradients():
    buffer = torch.randn(20)
    weights = [nn.Parameter(buffer[8:14].view(2, 3)), nn.Parameter(buffer[:6].view(3, 2))]
    copies = float64.widen_weights(weights)
    assert [(x.storage_offset(), x.untyped_storage().nbytes()) for x in copies] == [(8, 160), (0, 160)]
    torch.testing.assert_close(copies, [x.double() for x in weights], rtol=0, atol=0)
    gradients = torch.autograd.grad(copies[0].sum() + 2 * copies[1].sum(), weights)
    assert [x.unique().tolist() for x in gradients] == [[1], [2]]


@pytest.mark.parametrize("starts", [(0, 0), (0, 3), (0, 90)], ids=["tied", "overlapping", "far apart"])
def test_other_weights_are_copied_one_by_one(starts):
    buffer = torch.randn(max(starts) + 6)
    weights = [buffer[start : start + 6] for start in starts]
    copies = float64.widen_weights(weights)
    torch.testing.assert_close(copies, [x.double() for x in weights], rtol=0, atol=0)
    assert [x.untyped_storage().nbytes() for x in copies] == [48, 48]
