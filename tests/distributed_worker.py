"""What each of two processes checks. As in test_features.py, TF32 drops LOST and the sums are exact."""

from copy import deepcopy
from itertools import product

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import dotwise
from examples.distributed import WAYS, gradients, leave, shared_gradients
from tests.ops.attention.support import assert_close, draw, ours, with_gradients
from tests.support import LOST, whole


def exact_step():
    """A model, its input, and the gradients of one process."""
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU(), nn.Linear(4, 2, bias=False))
    for weight in model.parameters():
        weight.data = whole(*weight.shape).detach().clamp(-1, 1)
    x = whole(4, 4).detach()
    return model, x, gradients(deepcopy(model), x)


def check_the_drop_in(mesh):
    model, x, alone = exact_step()
    for weight in model.parameters():
        weight.data *= LOST
    assert not torch.equal(gradients(deepcopy(model), x)[0], alone[0])
    with dotwise.enabled("tf32"):
        for way in WAYS:
            torch.testing.assert_close(shared_gradients(way, model, x, mesh), alone, rtol=0, atol=0)


def check_an_assignment(mesh):
    model, x, alone = exact_step()
    model[2].weight.data *= LOST
    assert not torch.equal(gradients(deepcopy(model), x)[0], alone[0])
    with dotwise.assign(model, {"2": "tf32"}):
        for way in WAYS:
            torch.testing.assert_close(shared_gradients(way, model, x, mesh), alone, rtol=0, atol=0)
    sharded = fully_shard(model, mesh=mesh)
    with dotwise.assign(sharded, {"*": "tf32"}):
        found = gradients(sharded, x.chunk(2)[mesh.get_rank()])
    torch.testing.assert_close(found, alone, rtol=0, atol=0)


def check_a_head_under_mixed_precision(mesh):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[0].weight.data, model[1].weight.data = torch.eye(2), torch.tensor([[1.0, 0], [1, 1]])
    for each in (*model, model):
        fully_shard(each, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with dotwise.assign(model, {"1": "highest"}):
        logits = model(torch.tensor([[16, 2**-5]]))
        logits.sum().backward()
    assert (logits.dtype, logits.tolist()) == (torch.float32, [[16, 16 + 2**-5]])
    assert model[1].weight.grad.full_tensor().tolist() == [[16, 2**-5]] * 2


def check_the_functions(mesh):
    a, b = whole(2, 4, 6), whole(6, 8)
    expected = a @ b, *torch.autograd.grad((a @ b).sum(), (a, b))
    kept = {
        (Shard(0), Replicate()): Shard(0),
        (Replicate(), Shard(1)): Shard(2),
        (Shard(2), Shard(0)): Partial(),
    }
    for places in product([Replicate(), *map(Shard, range(3))], [Replicate(), Shard(0), Shard(1)]):
        x, y = (
            distribute_tensor(each.detach() * LOST, mesh, [place]).requires_grad_()
            for each, place in zip((a, b), places, strict=True)
        )
        result = dotwise.matmul(x, y, precision="tf32")
        assert places not in kept or result.placements == (kept[places],)
        found = [each.full_tensor() for each in (result, *torch.autograd.grad(result.sum(), (x, y)))]
        torch.testing.assert_close(found, list(expected), rtol=0, atol=0)

    bias = whole(8).detach()
    x, weight = (
        distribute_tensor(a.detach(), mesh, [Shard(2)]),
        distribute_tensor(b.detach().T, mesh, [Shard(1)]),
    )
    for linear in (dotwise.linear, torch.compile(dotwise.linear, backend="aot_eager", fullgraph=True)):
        result = linear(x, weight, distribute_tensor(bias, mesh, [Replicate()]))
        assert torch.equal(result.full_tensor(), a @ b + bias)


def check_attention(mesh):
    """Through the function, PyTorch's fused operators, and a call that it would not fuse."""
    attend = torch.nn.functional.scaled_dot_product_attention
    for way, batch, axis in product(("function", "drop-in"), ((2,), ()), (0, -3, -2)):
        tensors = draw("cpu", 16, heads=4, key_heads=4 if batch else 2, batch=batch)
        expected = with_gradients(ours("fp16x1"), tensors, tensors[0], enable_gqa=True)
        shards = [distribute_tensor(x, mesh, [Shard(axis % x.ndim)]) for x in tensors]
        with dotwise.enabled("fp16x1" if way == "drop-in" else None):
            found = with_gradients(
                attend if way == "drop-in" else ours("fp16x1"), shards, shards[0], enable_gqa=True
            )
        assert axis == -2 or found[0].placements == shards[0].placements
        assert_close([each.full_tensor() for each in found], expected)


def check_convolutions(mesh):
    model = nn.Sequential(nn.Conv1d(4, 4, 2, bias=False), nn.ConvTranspose1d(4, 2, 2, bias=False))
    for weight in model.parameters():
        weight.data = whole(*weight.shape).detach().sign()
    x = whole(4, 4, 4).detach().sign()
    alone = gradients(deepcopy(model), x)
    for weight in model.parameters():
        weight.data *= LOST
    assert not torch.equal(gradients(deepcopy(model), x)[0], alone[0])
    with dotwise.enabled("fp16x1"):
        for way in ("DDP", "FSDP2"):
            torch.testing.assert_close(shared_gradients(way, model, x, mesh), alone, rtol=0, atol=0)


CHECKS = (
    check_the_drop_in,
    check_an_assignment,
    check_a_head_under_mixed_precision,
    check_the_functions,
    check_attention,
    check_convolutions,
)

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    for check in CHECKS:
        check(init_device_mesh("cpu", (2,)))
    print("checked")
    leave()
