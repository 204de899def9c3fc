"""Every pair and triple of PyTorch's transforms over `dotwise.matmul`, beside the same over `torch.matmul`.

One operand holds a factor that TF32 drops, and the rest are small whole numbers. So the results are exact,
and equal only if every derivative is a product in the scheme too.
"""

import io
from functools import partial, reduce
from itertools import combinations, product

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dotwise
from tests.support import INF, LOST

pytestmark = [
    pytest.mark.usefixtures("cpu"),
    pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit.:DeprecationWarning"),
]

W, C, V = map(torch.tensor, ([[1.0, 2], [-1, 1]], [[1.0, -1], [2, 1]], [[1.0, 0], [-1, 1]]))
in_tf32 = partial(dotwise.matmul, precision="tf32")


def cubic(multiply, c):
    return lambda w: multiply(multiply(w, c), multiply(w, w))


def _with_gradient(w):
    return w if w.requires_grad else w.detach().requires_grad_()


def _backward(f, w, batched=False):
    w, v = _with_gradient(w), torch.stack([V, V.T]) if batched else V
    (grad,) = torch.autograd.grad(f(w), w, v, create_graph=True, is_grads_batched=batched)
    return grad.sum(0) if batched else grad


def _dual(f, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(w, V))).tangent


TRANSFORMS = {
    "grad": lambda f, w: func.grad(lambda x: (f(x) * V).sum())(w),
    "vjp": lambda f, w: func.vjp(f, w)[1](V)[0],
    "jvp": lambda f, w: func.jvp(f, (w,), (V,))[1],
    "jacrev": lambda f, w: func.jacrev(f)(w)[0, 1],
    "jacfwd": lambda f, w: func.jacfwd(f)(w)[1, 0],
    "vmap": lambda f, w: func.vmap(f, 1)(torch.stack([w, w.T], 1)).sum(0),
    "functionalize": lambda f, w: func.functionalize(lambda x: f(x.clone().mul_(-1)))(w),
    "backward": _backward,
    "batched-backward": partial(_backward, batched=True),
    "dual": _dual,
    "checkpoint": lambda f, w: checkpoint(f, w, use_reentrant=False),
}
"""Each makes a function from a matrix to a matrix of another such function."""


def stacked(names, f):
    return reduce(lambda inner, name: partial(TRANSFORMS[name], inner), reversed(names), f)


BROKEN = {("functionalize", "dual"), *((outer, "batched-backward") for outer in ("grad", "vjp", "jacrev"))}
"""An outer and an inner transform for which PyTorch itself reads freed memory, or leaks a batched tensor."""


@pytest.mark.parametrize("outer", TRANSFORMS)
def test_every_pair_and_triple_that_works_over_torch_matmul_gives_its_values(outer):
    compared = 0
    for names in ((outer, *rest) for count in range(3) for rest in product(TRANSFORMS, repeat=count)):
        if BROKEN & set(combinations(names, 2)):
            continue
        try:
            expected = stacked(names, cubic(torch.matmul, C))(W)
        except (RuntimeError, TypeError, AttributeError, AssertionError):
            continue  # PyTorch does not compose these.
        actual = stacked(names, cubic(in_tf32, C * LOST))(W)
        assert (actual is None) if expected is None else torch.equal(actual, expected), names
        compared += expected is not None and bool(expected.any())
    assert compared > 2 * len(TRANSFORMS)


@pytest.mark.parametrize("precision", [None, "highest", "fp16x3"])
def test_the_second_forward_derivative_of_a_square_is_two(precision):
    def square(w):
        return dotwise.matmul(w, w, precision=precision)

    one = torch.ones(1, 1)
    assert func.jvp(lambda w: func.jvp(square, (w,), (one,))[1], (3 * one,), (one,))[1] == 2


@pytest.mark.parametrize(
    "names", [("jvp",), ("dual",), ("jvp", "jvp"), ("jacfwd", "grad"), ("vmap", "vjp")], ids="-".join
)
def test_a_saved_graph_and_a_compiled_one_have_every_derivative(names):
    class Cubic(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("c", C * LOST)

        def forward(self, w):
            return cubic(in_tf32, self.c)(w)

    file, expected = io.BytesIO(), stacked(names, cubic(torch.matmul, C))(W)
    torch.export.save(torch.export.export(Cubic(), (W.clone(),)), file)
    file.seek(0)
    assert torch.equal(stacked(names, torch.export.load(file).module())(W), expected)
    # PyTorch cannot compile one `jvp` inside another.
    for backend in ("eager", "aot_eager") * (names != ("jvp", "jvp")):
        torch.compiler.reset()
        assert torch.equal(torch.compile(stacked(names, Cubic()), backend=backend)(W), expected)


@pytest.mark.parametrize("name", ["jvp", "dual"])
def test_an_operand_without_a_tangent_adds_no_nan_to_inf(name):
    w = W * torch.tensor([INF, 1])
    assert torch.equal(TRANSFORMS[name](lambda x: in_tf32(x, C), w), V @ C)


def test_a_bias_alone_may_have_a_tangent_also_on_a_subclass():
    class Marked(torch.Tensor):
        pass

    for x in (W, W.as_subclass(Marked)):
        with forward_ad.dual_level():
            result = dotwise.linear(x, C, forward_ad.make_dual(V[0], V[1]), precision="tf32")
            assert torch.equal(forward_ad.unpack_dual(result).tangent, V[1].expand(2, 2))


@pytest.mark.parametrize("name", ["batched-backward", "vjp", "functionalize"])
def test_no_kernel_is_given_a_tensor_that_only_wraps_another(kernels, monkeypatch, name):
    if kernels.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert dotwise.explain(W.to(kernels), W.to(kernels), precision="tf32").route == "triton"
    actual = TRANSFORMS[name](lambda w: in_tf32(w.to(kernels), (C * LOST).to(kernels)).cpu(), W)
    assert torch.equal(actual, TRANSFORMS[name](lambda w: w @ C, W))


def test_no_kernel_is_given_the_zeros_that_autograd_keeps_no_memory_for(kernels, monkeypatch):
    if kernels.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    w = W.to(kernels, copy=True).requires_grad_()
    in_tf32(w, w).sgn().sum().backward()
    assert torch.equal(w.grad, torch.zeros_like(w))


@pytest.mark.parametrize("precision", [None, "highest", "fp16x3"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_flop_counter_counts_it_as_it_does_torch_matmul(context, precision):
    def count(multiply):
        a, b = torch.ones(5, 3, 4, requires_grad=True), torch.ones(4, 2, requires_grad=True)
        with context(), FlopCounterMode(display=False) as counter:
            if (result := multiply(a, b)).requires_grad:
                result.sum().backward()
        return counter.get_total_flops()

    assert count(partial(dotwise.matmul, precision=precision)) == count(torch.matmul) >= 5 * 48
