"""`enabled` around generators, coroutines and compiled code."""

import asyncio
import inspect
import subprocess
import sys

import pytest
import torch

import dotwise
from tests.override.test_switch import in_force
from tests.support import LOST, whole

pytestmark = pytest.mark.usefixtures("cpu")


def test_a_generator_has_it_on_in_its_body_and_off_between_its_steps():
    @dotwise.enabled("tf32")
    def steps():
        given = yield in_force()
        with dotwise.enabled("tf32rn"):
            yield given, in_force()
            try:
                yield in_force()
            except KeyError:
                yield "caught", in_force()
        return in_force()

    body = steps()
    assert inspect.isgeneratorfunction(steps)
    assert (next(body), in_force()) == ("tf32", None)
    assert (body.send(7), in_force()) == ((7, "tf32rn"), None)
    assert (next(body), body.throw(KeyError()), in_force()) == ("tf32rn", ("caught", "tf32rn"), None)
    with pytest.raises(StopIteration) as end:
        next(body)
    assert (end.value.value, in_force()) == ("tf32", None)


def test_a_generator_that_is_closed_cleans_up_with_it_on():
    seen = []

    @dotwise.enabled("tf32")
    def steps():
        try:
            yield
        finally:
            seen.append(in_force())

    next(body := steps())
    body.close()
    assert (seen, in_force()) == (["tf32"], None)


def test_each_coroutine_has_its_own_while_they_take_turns():
    async def probe():
        before = in_force()
        await asyncio.sleep(0)
        return before, in_force()

    async def together():
        return await asyncio.gather(
            dotwise.enabled("tf32")(probe)(), probe(), dotwise.enabled("tf32rn")(probe)()
        )

    assert inspect.iscoroutinefunction(dotwise.enabled()(probe))
    assert asyncio.run(together()) == [("tf32",) * 2, (None,) * 2, ("tf32rn",) * 2]


def test_an_async_generator_does_too():
    seen = []

    @dotwise.enabled("tf32")
    async def steps(count):
        try:
            for _ in range(count):
                await asyncio.sleep(0)
                yield in_force()
        finally:
            seen.append(in_force())

    async def consume():
        found = [(each, in_force()) async for each in steps(2)]
        await anext(unfinished := steps(2))
        await unfinished.aclose()
        return found

    assert (asyncio.run(consume()), seen) == ([("tf32", None)] * 2, ["tf32"] * 2)


class Layer(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.weight.data, self.bias.data = whole(8, 8).detach() * LOST, whole(8).detach()

    @dotwise.enabled("tf32")
    def forward(self, x):
        hidden = super().forward(x).clamp(-3, 3)
        return torch.einsum("ij,jk->ik", hidden, self.weight).addmm_(x, self.weight, alpha=2, beta=-1)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_decorated_forward_compiles_whole_and_gives_what_it_does_uncompiled(context, backend):
    torch.compiler.reset()
    layer, x = Layer(), whole(4, 8)

    def model(x):
        return layer(x), x @ layer.weight

    with context():
        compiled, expected = torch.compile(model, backend=backend, fullgraph=True)(x), model(x)
    assert all(map(torch.equal, compiled, expected))
    # Only the product outside the decorated function keeps what TF32 drops.
    assert [bool(each.frac().any()) for each in compiled] == [False, True]
    assert in_force() is None
    if context is torch.enable_grad:
        ours, theirs = (torch.autograd.grad(each[0].sum(), x)[0] for each in (compiled, expected))
        assert torch.equal(ours, theirs)


def test_a_graph_break_inside_leaves_it_on_to_the_end_and_no_longer():
    torch.compiler.reset()
    x, weight = whole(4, 8).detach(), whole(8, 8).detach()

    @torch.compile(backend="aot_eager")
    def broken(x, weight):
        with dotwise.enabled("tf32"):
            first = x @ weight
            torch._dynamo.graph_break()
            second = x @ weight
        return first, second, x @ weight

    for _ in range(2):
        assert [torch.equal(each, x @ weight) for each in broken(x, weight * LOST)] == [True, True, False]
    assert in_force() is None


def test_inductor_takes_it_as_a_programs_first_use_of_dotwise():
    program = f"""
import torch, dotwise
device = "cuda" if torch.cuda.is_available() else "cpu"
@torch.compile(fullgraph=True)
@dotwise.enabled("tf32")
def forward(x):
    return x @ x
assert (forward(torch.full((2, 2), {LOST}, device=device)) == 2).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
