"""`assign`. Each product here has a width of its own, by which the schemes that it ran at are told apart."""

import gc
import io
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dotwise
from dotwise.ops.gemm import reference
from dotwise.override import boundaries, switch
from tests.support import DEVICE, LOST, setting, whole

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture
def ran(monkeypatch):
    """Gives each width's schemes since it was last called, and how often each ran if that is asked for."""
    found, multiply = defaultdict(list), reference.multiply

    def record(a, b, scheme, *rest):
        found[max(*a.shape[-2:], b.shape[-1])].append(scheme.name)
        return multiply(a, b, scheme, *rest)

    def since(counted=False):
        result = {width: names if counted else " ".join(sorted(set(names))) for width, names in found.items()}
        found.clear()
        return result

    monkeypatch.setattr(reference, "multiply", record)
    return since


class Wide(nn.Module):
    """One product of that width, with modules before and after it."""

    def __init__(self, width, first=None, last=None, multiply=torch.matmul):
        super().__init__()
        self.weight, self.multiply = nn.Parameter(torch.randn(4, width)), multiply
        self.first, self.last = first or nn.Identity(), last or nn.Identity()

    def forward(self, x):
        return self.last(self.multiply(self.first(x), self.weight)[:, :4].sin())


def nested():
    return Wide(10, Wide(11, Wide(12)), Wide(13, last=Wide(14)))


def batch():
    return torch.randn(3, 4, requires_grad=True)


NESTED = {"first": "tf32", "first.first": "bf16x3", "last.last": "fp16x1"}
WIDTHS = {11: "tf32", 12: "bf16x3", 14: "fp16x1"}


@pytest.mark.parametrize("outside", [None, "fp16x3"])
def test_the_innermost_module_wins_forward_and_backward_and_elsewhere_the_drop_ins_state_holds(ran, outside):
    model, expected = nested(), WIDTHS | (dict.fromkeys((10, 13), outside) if outside else {})
    if outside:
        dotwise.enable(outside)
    with dotwise.assign(model, NESTED):
        loss = model(batch()).sum()
        assert ran(counted=True) == {width: [name] for width, name in expected.items()}
        loss.backward()
        assert ran(counted=True) == {width: [name] * 2 for width, name in expected.items()}


def test_a_level_keeps_a_module_from_a_scheme_around_it(ran):
    model = nested()
    with dotwise.enabled("tf32"), dotwise.assign(model, {"first": "highest", "last": "high"}):
        model(batch()).sum().backward()
    assert ran() == {10: "tf32"}


def test_removing_it_leaves_no_trace_and_the_state_dict_never_has_one(ran):
    model = nested()
    before = deepcopy(model.state_dict())
    handle = dotwise.assign(model, NESTED)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    loss = model(batch()).sum()
    ran()
    handle.remove()
    handle.remove()
    (loss + model(batch()).sum()).backward()
    assert (ran(), switch._installed) == ({}, {})
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def blocks():
    return nn.ModuleDict(
        {"embed": Wide(10), "blocks": nn.ModuleList([Wide(11, Wide(12)), Wide(13, Wide(14))])}
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"*": "A"}, "AAAAA"),
        ({"": "A", "blocks": "B"}, "ABBBB"),
        ({"blocks.*": "A"}, "-AAAA"),
        ({"blocks.0": "B", "blocks.*": "A"}, "-BBAA"),
        ({"blocks.1*": "B", "b*": "A", "*.first": "C"}, "-ACBC"),
        ({"*s.0": "A", "blo*0": "B"}, "-BB--"),
        ({"blocks.*1": "B", "*.1": "A"}, "---BB"),
        ({"blocks.1": "B", "blocks.1*": "A"}, "---BB"),
        ({}, "-----"),
    ],
)
def test_names_and_patterns_reach_modules_whose_containers_are_never_called(ran, given, expected):
    model, names = blocks(), {"A": "tf32", "B": "bf16x3", "C": "fp16x1"}
    with dotwise.assign(model, {pattern: names[each] for pattern, each in given.items()}):
        model.blocks[1](model.blocks[0](model.embed(batch()))).sum().backward()
    assert ran() == {width: names[each] for width, each in enumerate(expected, 10) if each != "-"}


def test_two_assignments_nest_as_one_and_the_later_wins_a_tie(ran):
    model = nested()
    with dotwise.assign(model, {"first": "tf32", "last": "tf32"}):
        with dotwise.assign(model, {"": "bf16x3", "last": "fp16x1"}):
            model(batch()).sum().backward()
        assert ran() == {10: "bf16x3", 11: "tf32", 12: "tf32", 13: "fp16x1", 14: "fp16x1"}
        model(batch()).sum().backward()
        assert ran() == dict.fromkeys(range(11, 15), "tf32")


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"embed": "tf32", "blocks.0.frist": "tf32"}, ValueError, "did you mean 'blocks.0.first'"),
        ({"first": "tf32"}, ValueError, "did you mean 'embed.first', 'blocks.0.first'"),
        ({"block.*": "tf32"}, ValueError, r"matches 'block\.\*'; did you mean 'blocks"),
        ({"[?": "tf32"}, ValueError, "named_modules.*'embed', 'blocks'"),
        ({"embed": "tf33"}, ValueError, "unknown precision 'tf33'"),
        ({"embed": None}, TypeError, "unknown precision None"),
        ({0: "tf32"}, TypeError, "must be a str"),
        ("tf32", TypeError, "must be a dict"),
    ],
)
def test_a_wrong_assignment_says_why_and_changes_nothing(given, error, words):
    model = blocks()
    with pytest.raises(error, match=words):
        dotwise.assign(model, given)
    assert not any(each._forward_pre_hooks for each in model.modules())


def test_what_is_no_module_is_refused():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not function"):
        dotwise.assign(nested, {})


class Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad @ b.T, a.T @ grad


def into_a_view(a, b):
    result = torch.zeros(len(a) + 1, b.shape[1])
    result[1:].addmm_(a, b)
    return result[1:]


@pytest.mark.parametrize("multiply", [Own.apply, into_a_view, dotwise.matmul, partial(torch.einsum, "ij,jk")])
def test_an_assignment_holds_for_any_way_to_multiply(ran, multiply):
    model = Wide(10, Wide(11, multiply=multiply), multiply=multiply)
    with dotwise.assign(model, {"first": "tf32"}):
        model(batch()).sum().backward()
    assert ran(counted=True) == {11: ["tf32"] * 3}


def test_a_precision_that_a_call_states_holds_and_other_types_are_left(ran):
    model = Wide(10, multiply=partial(dotwise.matmul, precision="bf16x3"))
    wide = Wide(11, multiply=dotwise.matmul).double()
    with dotwise.assign(nn.ModuleList([model, wide]), {"*": "tf32"}):
        wide(model(batch()).double()).sum().backward()
    assert ran() == {10: "bf16x3"}


def test_an_assignment_holds_for_a_loss_that_a_module_keeps_aside(ran):
    class Router(Wide):
        def forward(self, x):
            self.balance = super().forward(x).sum()
            return x

    with dotwise.assign(model := Router(10), {"": "tf32"}):
        model(batch())
        model.balance.backward()
    assert ran(counted=True) == {10: ["tf32"] * 3}


def on_another_thread(function, *arguments, **options):
    """As a GPU's backward pass runs. The thread's nodes are numbered from zero again."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


@pytest.mark.parametrize("call", [lambda function, *x, **y: function(*x, **y), on_another_thread])
@pytest.mark.parametrize("inside", [False, True])
def test_an_assignment_holds_for_forces_and_their_gradients(ran, call, inside):
    class Forces(Wide):
        def forward(self, x):
            energy = super().forward(x).sum()
            return call(torch.autograd.grad, energy, x, create_graph=True)[0] if inside else energy

    model, x = Forces(10, Wide(11), Wide(12)), batch()
    with dotwise.enabled("fp16x3"), dotwise.assign(model, {"": "tf32", "first": "bf16x3"}):
        forces = model(x) if inside else call(torch.autograd.grad, model(x), x, create_graph=True)[0]
        call((forces @ torch.ones(4, 20)).square().sum().backward)
    assert ran() == {10: "tf32", 11: "bf16x3", 12: "tf32", 20: "fp16x3"}


def test_an_assignment_holds_under_torch_func(ran):
    with dotwise.assign(model := nested(), NESTED):
        slopes = torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(batch()[:, None])
        assert ran(counted=True) == {width: [name] * 2 for width, name in WIDTHS.items()}
        slopes.square().sum().backward()
        assert ran(counted=True) == {width: [name] * 4 for width, name in WIDTHS.items()}


class Checkpointed(Wide):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("own", [{}, {"": "bf16x3"}])
def test_a_checkpoint_runs_again_at_the_precisions_of_its_first_run(ran, reentrant, own):
    model = Checkpointed(10, Wide(11), Wide(12))
    model.reentrant = reentrant
    with dotwise.assign(model, {"last": "tf32"} | own):
        model(batch()).sum().backward()
    assert ran(counted=True) == {12: ["tf32"] * 4} | {width: ["bf16x3"] * 4 for width in (10, 11) if own}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_forward_pass_that_is_cut_short_leaves_nothing_in_force(ran, error):
    def fail(a, b):
        raise error

    model = Wide(10, Wide(11, multiply=fail))
    with dotwise.assign(model, {"": "tf32", "first": "bf16x3"}):
        with pytest.raises(error):
            model(batch())
        Wide(12)(batch())
    assert ran() == {}


def test_an_assignment_does_not_reach_another_thread_meanwhile(ran):
    def beside(a, b):
        (thread := threading.Thread(target=Wide(11), args=(batch(),))).start()
        thread.join()
        return a @ b

    with dotwise.assign(model := Wide(10, multiply=beside), {"": "tf32"}):
        model(batch())
    assert ran() == {10: "tf32"}


def test_a_copy_and_a_saved_model_keep_it(ran, monkeypatch):
    model, file = nn.Sequential(nn.Linear(4, 10)), io.BytesIO()
    with dotwise.assign(model, {"0": "tf32"}):
        copy = deepcopy(model)
        torch.save(model, file)
    for each in (copy, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        each(batch()).sum().backward()
        assert ran(counted=True) == {10: ["tf32"] * 3}
    monkeypatch.setattr(boundaries, "PICKLE_VERSION", 0)
    with pytest.raises(RuntimeError, match="in format 1; upgrade dotwise"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    del copy, each
    gc.collect()
    dotwise.disable()
    assert switch._installed == {}


def test_an_encoders_fast_path_does_not_pass_its_layers_by(ran):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 40, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad(), dotwise.assign(model, {"*.linear1": "fp16x3"}):
        found = model(x, src_key_padding_mask=padding)
        assert ran(counted=True) == {40: ["fp16x3"]}
    with torch.no_grad():
        torch.testing.assert_close(found, model(x, src_key_padding_mask=padding))


def compiled_ways(backend):
    whole_graph = partial(torch.compile, backend=backend, fullgraph=True)

    def in_place(model):
        model.compile(backend=backend)
        return model

    return {
        "whole": whole_graph,
        "inside": lambda model: whole_graph(lambda x: model(x)),
        "in place": in_place,
    }


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("way", compiled_ways(None))
def test_an_assignment_holds_in_a_compiled_model_from_when_it_is_made_until_it_is_removed(ran, backend, way):
    torch.compiler.reset()
    model = nested()
    compiled = compiled_ways(backend)[way](model)
    compiled(batch())
    with dotwise.assign(model, NESTED | {"": "tf32rn", "last": "highest"}):
        compiled(batch()).sum().backward()
        assert ran(counted=True) == {width: [name] * 3 for width, name in (WIDTHS | {10: "tf32rn"}).items()}
        with torch.inference_mode():
            compiled(batch())
        assert ran() == WIDTHS | {10: "tf32rn"}
    compiled(batch()).sum().backward()
    assert ran() == {}


def test_blocks_that_are_compiled_apart_share_their_code_only_if_they_share_a_precision(ran):
    torch.compiler.reset()
    model, graphs = nn.Sequential(*(Wide(10, Wide(11)) for _ in range(4))), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in model:
        block.compile(backend=backend)
    with dotwise.assign(model, {"1.first": "tf32", "2.first": "bf16x3", "3.first": "tf32"}):
        model(batch())
    assert (ran(counted=True), len(graphs)) == ({11: ["tf32", "bf16x3", "tf32"]}, 3)


def broken(a, b):
    torch._dynamo.graph_break()
    return a @ b


@pytest.mark.parametrize("way", ["wrapped", "in place"])
@pytest.mark.parametrize(
    "middle",
    [Checkpointed, *(partial(Wide, multiply=each) for each in (broken, Own.apply, dotwise.matmul))],
    ids=["checkpoint", "graph break", "own function", "dotwise"],
)
def test_an_assignment_holds_through_what_a_compiled_model_may_contain(ran, middle, way):
    torch.compiler.reset()
    model = Wide(10, middle(11, Wide(12), Wide(13)))
    if way == "in place":
        model.first.compile(backend="aot_eager")
    with dotwise.assign(model, {"first": "tf32", "first.last": "bf16x3"}):
        (model if way == "in place" else torch.compile(model, backend="aot_eager"))(batch()).sum().backward()
    times = 3 + (middle is Checkpointed)
    assert ran(counted=True) == {11: ["tf32"] * times, 12: ["tf32"] * times, 13: ["bf16x3"] * times}


@pytest.mark.parametrize("change", [lambda model: model, partial(torch.compile, backend="aot_eager")])
def test_an_assignment_holds_over_a_block_that_is_enabled_inside(ran, change):
    torch.compiler.reset()
    model = Wide(10, Wide(11, multiply=dotwise.enabled("bf16x3")(lambda a, b: a @ b)))
    with dotwise.assign(model, {"first": "tf32"}):
        change(model)(batch())
    assert ran() == {11: "tf32"}


def test_inductor_gives_the_bits_of_an_uncompiled_model():
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)).to(DEVICE)
    weights, x = whole(2, 8, 8, device=DEVICE).detach(), whole(4, 8, device=DEVICE)
    expected = x @ weights[0].T @ weights[1].T
    for layer, weight in zip(model, weights * LOST, strict=True):
        layer.weight.data = weight
    with dotwise.assign(model, {"*": "tf32"}):
        found = torch.compile(lambda x: model(x), fullgraph=True)(x)
        grads = [torch.autograd.grad(each, x, torch.ones_like(each))[0] for each in (found, expected)]
    assert (torch.equal(found, expected), torch.equal(*grads)) == (True, True)


@pytest.mark.gpu
@pytest.mark.usefixtures("fast")
@pytest.mark.parametrize("flag", ["highest", "high"])
def test_each_level_takes_its_own_scheme_on_a_gpu_whatever_pytorchs_flag(taken, flag):
    model = nn.Sequential(nn.Linear(8192, 8192), nn.Linear(8192, 8192)).to(DEVICE)
    x = torch.randn(8192, 8192, device=DEVICE, requires_grad=True)
    with setting(flag), dotwise.assign(model, {"0": "highest", "1": "high"}):
        model(x).square().sum().backward()
    assert [scheme for _, scheme in taken] == ["fp16x3", *["fp16x1"] * 3, *["fp16x3"] * 2]
