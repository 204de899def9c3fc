"""A backward pass is no coarser than the precision that was named for its forward pass."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import dotwise
from tests.override.test_assignment import Own, into_a_view, on_another_thread
from tests.support import DEVICE, LOST, setting, whole

pytestmark = pytest.mark.usefixtures("cpu")


def convolved(x, weight):
    return (
        functional.conv1d(x[..., None].expand(-1, -1, 2), weight.T[..., None].expand(-1, -1, 2))[..., 0] / 2
    )


def is_fine(out, x):
    """Tell whether the gradient has kept the bits of the weight that TF32 and `fp16x1` drop."""
    return bool(torch.autograd.grad(out.sum(), x)[0].frac().any())


@pytest.fixture
def operands():
    torch.compiler.reset()
    return whole(4, 8), whole(8, 8).detach().abs() * LOST


WAYS = {
    "product": torch.matmul,
    "convolution": convolved,
    "own function": Own.apply,
    "in place on a view": into_a_view,
    "compiled": torch.compile(lambda x, weight: x @ weight, backend="aot_eager"),
    "another thread": partial(on_another_thread, torch.matmul),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_block_holds_for_its_backward_pass_under_a_coarser_state(operands, way):
    dotwise.enable("fp16x1")
    x, weight = operands
    before = x @ weight
    with dotwise.enabled("fp16x3"):
        inside = WAYS[way](x, weight)
    after = x.clone().clone() @ weight
    assert [is_fine(each, x) for each in (before, inside, after)] == [False, True, False]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("precision", ["fp16x3", "highest"])
def test_a_block_inside_a_compiled_function_holds_for_its_backward_pass(operands, backend, precision):
    dotwise.enable("tf32")
    fine = dotwise.enabled(precision)(lambda x, weight: x @ weight)
    assert is_fine(torch.compile(fine, backend=backend, fullgraph=True)(*operands), operands[0])


def test_enable_holds_for_the_backward_pass_after_it_has_been_changed(operands):
    dotwise.enable("fp16x3")
    out = torch.matmul(*operands)
    dotwise.enable("tf32")
    assert is_fine(out, operands[0])


def test_a_finer_state_holds_over_a_coarse_forward_pass(operands):
    with dotwise.enabled("tf32"):
        out = torch.matmul(*operands)
    assert is_fine(out, operands[0])


def test_a_blocks_precision_holds_under_torch_func(operands):
    x, weight = operands
    dotwise.enable("tf32")
    with dotwise.enabled("fp16x3"):
        out, pull_back = torch.func.vjp(lambda y: y @ weight, x.detach())
    assert pull_back(torch.ones_like(out))[0].frac().any()


def test_a_blocks_precision_holds_for_second_derivatives(operands):
    x, weight = operands
    dotwise.enable("tf32")
    with dotwise.enabled("fp16x3"):
        out = x @ weight
    grad = torch.ones_like(out, requires_grad=True)
    assert is_fine(torch.autograd.grad(out, x, grad, create_graph=True)[0], grad)


def test_a_blocks_precision_holds_for_the_first_of_more_blocks_than_are_remembered_one_by_one(
    operands, monkeypatch
):
    monkeypatch.setattr("dotwise.runtime.history.MOST_SPANS", 4)
    dotwise.enable("tf32")
    outs = [dotwise.enabled(each)(torch.matmul)(*operands) for each in ("fp16x3", "tf32") * 6]
    assert all(is_fine(each, operands[0]) for each in outs[::2])
    assert not is_fine(outs[-1], operands[0])


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["product", "convolution"])
def test_highest_holds_after_its_block_where_pytorchs_flags_allow_tf32(way):
    x, weight = whole(256, 256, device=DEVICE), whole(256, 256, device=DEVICE).detach().abs() * LOST
    with setting("high"):
        plain = is_fine(WAYS[way](x, weight), x)
        with dotwise.enabled("highest"):
            out = WAYS[way](x, weight)
        assert is_fine(out, x)
        assert is_fine(WAYS[way](x, weight), x) == plain
