"""Recurrent layers under the drop-in, on the kernel and step by step, beside float64."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.utils.checkpoint import checkpoint

import dotwise
from dotwise.numerics.schemes import FP16X1, FP16X3, IEEE
from dotwise.ops.recurrent import recurrence, rules
from dotwise.ops.recurrent.plan import FMA_TILES, RESIDENT_UNITS, RESIDENT_WARPS, TILES, Tile
from tests.ops.recurrent.support import LAYERS, assert_like_float32, with_gradients
from tests.support import INF, LARGEST, NAN, assert_same_bits, assert_within_hosts_bound, on_gpu

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture
def passes(monkeypatch):
    """Gives the plan of each pass that has run on the kernel."""
    found, start = [], recurrence.Recurrence.__init__

    def record(self, route, *rest, **options):
        found.append(route.plan)
        start(self, route, *rest, **options)

    monkeypatch.setattr(recurrence.Recurrence, "__init__", record)
    return found


@pytest.fixture
def forcing(monkeypatch):
    """Gives a function that changes these fields of every plan."""
    make = rules.make_plans

    def force(**fields):
        monkeypatch.setattr(rules, "make_plans", lambda *x: [replace(next(make(*x)), **fields)])

    return force


def run(layer, x, form="batched", call=None, precision="fp16x3"):
    with dotwise.enabled(precision, ops=["recurrent"]):
        return with_gradients(layer, x, form, call)


@pytest.mark.parametrize(
    ("kind", "form"), [*((x, "packed") for x in LAYERS), ("LSTM", "unbatched"), ("GRU", "batched")]
)
def test_results_and_gradients_err_as_in_float32(device, passes, request, kind, form):
    layer, x = LAYERS[kind]().to(device), torch.randn(5, 5, 24, device=device)
    assert_like_float32(run(layer, x, form), layer, lambda *x: with_gradients(*x, form), x)
    assert len(passes) == 2 * ("kernels" in request.node.name)


@pytest.mark.parametrize(
    ("scheme", "tile", "slices"),
    [
        (FP16X3, TILES[0], 4),
        (IEEE, FMA_TILES[0], 2),
        *(on_gpu(FP16X3, each, 2) for each in TILES[1:]),
        *(on_gpu(IEEE, each, 1) for each in FMA_TILES[1:]),
    ],
    ids=lambda x: getattr(x, "name", str(x)),
)
def test_each_tile_is_right_with_ragged_edges_and_given_states(kernels, forcing, scheme, tile, slices):
    forcing(scheme=scheme, **tile._asdict(), slices=slices, k=64 if scheme.pieces else 32)
    steps, batch, units = (30, 150, 301) if kernels.type == "cuda" else (2, 17, 67)
    layer, x = nn.GRU(8, units).to(kernels), torch.randn(steps, batch, 8, device=kernels)

    def from_a_state(layer, x):
        return with_gradients(
            layer, x, "batched", lambda x: layer(x, x[:1, :, :1] * x[1:2, :, :1].expand(-1, -1, units))
        )

    with dotwise.enabled("fp16x3"):
        found = from_a_state(layer, x)
    assert_like_float32(found, layer, from_a_state, x)


@pytest.mark.parametrize(
    ("kind", "units"),
    [("LSTM", 30), ("GRU", 32), ("tanh", 7), on_gpu("relu", 50), on_gpu("LSTM", 128), on_gpu("GRU", 100)],
)
def test_the_kernel_that_holds_the_weight_is_right_for_packed_sequences(kernels, forcing, kind, units):
    held = next(x for x in RESIDENT_UNITS if x >= units)
    forcing(scheme=IEEE, k=held, **Tile(1, held, held, min(held**2 // 1024, RESIDENT_WARPS))._asdict())
    make = partial(nn.RNN, nonlinearity=kind) if kind.islower() else getattr(nn, kind)
    layer, x = make(24, units, bidirectional=True).to(kernels), torch.randn(5, 5, 24, device=kernels)
    assert_like_float32(run(layer, x, "packed"), layer, lambda *x: with_gradients(*x, "packed"), x)


def test_each_of_unsorted_packed_sequences_is_as_if_alone(kernels):
    layer, sequences = LAYERS["projected"]().to(kernels), torch.randn(10, 24, device=kernels).split([2, 5, 3])
    states = torch.randn(4, 3, 16, device=kernels), torch.randn(4, 3, 32, device=kernels)

    def together(layer, *x):
        output, finals = layer(pack_sequence(x[2:], enforce_sorted=False), x[:2])
        return [*unpack_sequence(output), *finals]

    def alone(layer, *x):
        outputs, finals = zip(*(layer(y, (x[0][:, i], x[1][:, i])) for i, y in enumerate(x[2:])), strict=True)
        return [*outputs, *(torch.stack(each, 1) for each in zip(*finals, strict=True))]

    with dotwise.enabled("fp16x3"):
        found = together(layer, *states, *sequences)
    assert_like_float32(found, layer, alone, *states, *sequences)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("kind", ["huge", "scaled against each other", "tiny", "not finite"])
def test_a_steps_product_keeps_the_products_bound(device, kind, backward):
    layer = nn.RNN(1, 160, nonlinearity="relu", bias=False).to(device)
    a, weight = torch.rand(5, 160, device=device), layer.weight_hh_l0.detach().uniform_()
    b, scales = weight if backward else weight.T, 2.0 ** torch.linspace(-50, 50, 160, device=device).round()
    if kind == "huge":
        a[1, 7], b[7, ::2], a[2] = LARGEST / 4, 0, a[2] * 1e30
    elif kind == "scaled against each other":
        a, b = a * scales, b.div_(scales[:, None])
    elif kind == "tiny":
        a *= 2.0**-120
    else:
        a[0, 3], a[3, 9], b[5, 11] = INF, NAN, INF
    state = (torch.ones_like(a) if backward else a)[None].requires_grad_()
    with dotwise.enabled("fp16x3"):
        found = layer(a.new_zeros(1, 5, 1), state)[0]
        found = torch.autograd.grad(found, state, a[None])[0] if backward else found
    assert_within_hosts_bound(found[0].detach(), a, b, "fp16x3")


def test_tanh_and_its_gradient_are_right_to_a_few_roundings_at_any_size(kernels):
    layer = nn.RNN(1, 1, bias=False).to(kernels)
    layer.weight_ih_l0.detach().fill_(1)
    sizes = torch.cat([2.0 ** torch.arange(-100, 100, 8.0), torch.linspace(0, 3, 36), torch.tensor([INF])])
    x = torch.cat([sizes, -sizes]).to(kernels).view(1, -1, 1)
    with dotwise.enabled("fp16x3"), torch.no_grad():
        found = layer(x)[0]
    torch.testing.assert_close(found.double(), x.double().tanh(), rtol=4 * 2**-24, atol=0)


def test_dropout_of_one_leaves_the_input_no_gradient_and_evaluation_has_none(device):
    layer, x = (
        nn.LSTM(24, 32, 2, dropout=1.0).to(device),
        torch.randn(3, 4, 24, device=device, requires_grad=True),
    )
    with dotwise.enabled("fp16x3"):
        assert not torch.autograd.grad(layer(x)[0].sum(), x)[0].any()
    evaluated, layer.dropout = run(layer.eval(), x), 0.0
    for pair in zip(evaluated, run(layer.train(), x), strict=True):
        assert_same_bits(*pair)


def test_dropout_keeps_its_share_and_both_passes_and_a_checkpoint_drop_the_same(device):
    layer = nn.RNN(32, 32, 2, "relu", bias=False, dropout=0.25).to(device)
    for name, each in layer.named_parameters():
        each.detach().copy_(torch.eye(32) * ("ih" in name))
    x = torch.ones(4, 16, 32, device=device)
    out, _, grad, *_ = run(layer, x, call=lambda x: checkpoint(layer, x, use_reentrant=False))
    assert out.unique().tolist() == pytest.approx([0, 4 / 3])
    # Five standard deviations of the share among 2048 draws are 0.048.
    assert abs((out == 0).float().mean() - 0.25) < 0.048
    torch.testing.assert_close(grad[:-1], out[:-1], rtol=2**-20, atol=0)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*contiguous chunk")
def test_weight_norm_gets_its_gradient_and_the_next_call_uses_the_new_weight(kernels):
    layer = nn.utils.parametrizations.weight_norm(nn.GRU(8, 16, bias=False).to(kernels), "weight_hh_l0")
    layer.flatten_parameters()
    x, gain = torch.randn(4, 3, 8, device=kernels), layer.parametrizations.weight_hh_l0.original0
    before = run(layer, x)
    with torch.no_grad():
        gain *= 2
    plain = nn.GRU(8, 16, bias=False).to(kernels)
    plain.load_state_dict({name: getattr(layer, name) for name in plain.state_dict()})
    assert all(each.any() for each in before)
    assert_like_float32(run(layer, x)[:3], plain, lambda *x: with_gradients(*x, "batched")[:3], x)


@pytest.mark.parametrize("kind", ["projected", "GRU"])
def test_a_gradient_penalty_works_in_evaluation_mode(kernels, kind):
    def penalise(layer, x):
        (slope,) = torch.autograd.grad(
            layer(x := x.detach().requires_grad_())[0].square().sum(), x, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    layer, x = LAYERS[kind]().to(kernels).eval(), torch.randn(3, 2, 24, device=kernels)
    with dotwise.enabled("fp16x3", ops=["recurrent"]):
        found = penalise(layer, x)
    assert_like_float32(found, layer, penalise, x)


def test_frozen_weights_unused_results_and_changes_in_place_are_allowed(kernels):
    def last_cell(layer, x):
        layer.weight_hh_l0.requires_grad_(False)
        output, (_, cell) = layer(x)
        output.zero_()
        return torch.autograd.grad(cell.mul_(2).sum(), [x for x in layer.parameters() if x.requires_grad])

    layer, x = LAYERS["LSTM"]().to(kernels), torch.randn(3, 2, 24, device=kernels)
    with dotwise.enabled("fp16x3"):
        found = last_cell(layer, x)
    assert found[1].data_ptr() != found[2].data_ptr()
    assert_like_float32(
        found,
        layer,
        lambda layer, x: torch.autograd.grad(
            2 * layer(x)[1][1].sum(), [y for y in layer.parameters() if y.requires_grad]
        ),
        x,
    )


def test_the_same_call_gives_the_same_bits_with_pytorchs_strides_in_any_mode(kernels):
    layer, x = LAYERS["GRU"]().to(kernels), torch.randn(3, 4, 24, device=kernels)
    with dotwise.assign(layer, {"": "fp16x3"}):
        first = with_gradients(layer, x, "batched")
        with torch.inference_mode():
            assert_same_bits(layer(x)[0], first[0])
    for pair in zip(first, run(layer, x), strict=True):
        assert_same_bits(*pair)
    assert first[0].stride() == layer(x)[0].stride()


def test_an_empty_batch_or_sequence_gets_pytorchs_result_or_error(device):
    layer = LAYERS["LSTM"]().to(device)
    found = run(layer, torch.randn(3, 0, 24, device=device))
    assert found[0].shape == (3, 0, 32)
    assert not any(each.any() for each in found)
    with pytest.raises(RuntimeError, match="sequence length"):
        run(layer, torch.randn(0, 3, 24, device=device))


def test_one_piece_errs_as_tf32_does(device):
    layer, x = LAYERS["LSTM"]().to(device), torch.randn(5, 5, 24, device=device)
    exact = deepcopy(layer).double()(x.double())[0]
    assert 2**-16 < (run(layer, x, precision=FP16X1.name)[0] - exact).norm() / exact.norm() < 2**-10


def test_a_transform_gets_the_steps_at_the_scheme(cpu):
    layer, x = LAYERS["GRU"](), torch.randn(3, 4, 24)
    with dotwise.enabled("fp16x3", ops=["recurrent"]):
        found = torch.func.grad(lambda x: sum(y.sum() for y in layer(x)))(x)
    assert_like_float32([found], layer, lambda *x: with_gradients(*x, "batched")[2:3], x)


def test_compiled_code_and_ddp_give_the_same_bits(kernels, tmp_path):
    layer, x = LAYERS["GRU"]().to(kernels), torch.randn(3, 4, 24, device=kernels)
    expected = run(layer, x)
    for pair in zip(
        run(layer, x, call=torch.compile(lambda x: layer(x), backend="aot_eager")), expected, strict=True
    ):
        assert_same_bits(*pair)
    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        with dotwise.enabled("fp16x3"):
            sum(each.sum() for each in nn.parallel.DistributedDataParallel(layer)(x)).backward()
    finally:
        distributed.destroy_process_group()
    for each, grad in zip(layer.parameters(), expected[3:], strict=True):
        assert_same_bits(each.grad, grad)
