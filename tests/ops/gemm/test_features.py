"""The functions and the drop-in inside PyTorch's other features.

The scheme is "tf32", whose results no other route gives, and the data is such that its sums are exact.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dotwise
from dotwise.ops.gemm.autograd import custom_op
from dotwise.testing import assert_matmul_close
from tests.support import DEVICE, LOST, assert_same_bits, whole


@pytest.fixture(params=["functions", "drop-in"])
def linear(request):
    if request.param == "functions":
        yield lambda x, weight, bias=None: dotwise.linear(x, weight, bias, precision="tf32")
    else:
        with dotwise.enabled("tf32"):
            yield functional.linear


@pytest.fixture
def where(request):
    """The GPU if there is one. The interpreter would add only time."""
    return DEVICE if DEVICE.type == "cuda" else request.getfixturevalue("cpu")


@pytest.fixture
def data(where):
    """x, weight and bias."""
    return [whole(*shape, device=where).detach() for shape in [(3, 4, 8), (8, 8), (8,)]]


def exactly(function, *tensors):
    """What it gives with PyTorch's own layer in float64, which the drop-in leaves alone."""
    results = function(functional.linear, *(x.double() for x in tensors))
    return torch.utils._pytree.tree_map(lambda x: x.float(), results)


def assert_exact_but_for_what_tf32_drops(function, linear, x, weight, bias):
    ours = function(linear, x, weight * LOST, bias)
    torch.testing.assert_close(ours, exactly(function, x, weight, bias), rtol=0, atol=0)


def gradients(linear, *tensors, orders=1):
    inputs = [x.clone().requires_grad_() for x in tensors]
    first = torch.autograd.grad(
        (linear(*inputs) * linear(*inputs).sign()).sum(), inputs, create_graph=orders > 1
    )
    return first if orders == 1 else torch.autograd.grad(first[0].square().sum(), inputs[1])


FEATURES = {
    "double-backward": lambda f, *tensors: gradients(f, *tensors, orders=2),
    "vmap": lambda f, x, w, b: func.vmap(f, (1, None, None))(x, w, b),
    "vmap-of-weights": lambda f, x, w, b: func.vmap(f, (None, 0))(x[0], torch.stack([w, -w])),
    "vmap-of-vectors": lambda f, x, w, b: func.vmap(func.vmap(lambda v: f(v, w)))(x),
    "grad": lambda f, x, w, b: func.grad(lambda *t: f(*t).abs().sum(), (0, 1, 2))(x, w, b),
    "per-sample-grad": lambda f, x, w, b: func.vmap(func.grad(lambda w, x: f(x, w).abs().sum()), (None, 0))(
        w, x
    ),
    "jvp": lambda f, x, w, b: func.jvp(f, (x, w, b), (x.flip(0), w.T, b)),
    "hessian": lambda f, x, w, b: func.hessian(lambda v: f(v, w).square().sum())(x[0]),
    "checkpoint": lambda f, *t: gradients(lambda *u: checkpoint(f, *u, use_reentrant=False), *t),
    "inference-mode": lambda f, *t: torch.inference_mode()(lambda: f(*(x + 0 for x in t)))(),
    "make-fx": lambda f, x, w, b: make_fx(lambda *t: f(*t))(x * 0, w, b)(x, w, b),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_computes_in_the_scheme(linear, data, feature):
    assert_exact_but_for_what_tf32_drops(FEATURES[feature], linear, *data)


@pytest.mark.parametrize("feature", ["vmap", "grad", "make-fx"])
def test_the_kernels_serve_such_features_too(kernels, linear, feature):
    tensors = [whole(*shape, device=kernels).detach() for shape in [(3, 4, 8), (8, 8), (8,)]]
    assert_exact_but_for_what_tf32_drops(FEATURES[feature], linear, *tensors)


def test_autocast_decides_for_the_drop_in_and_for_no_precision(data, where):
    with torch.autocast(where.type, torch.bfloat16):
        expected = functional.linear(*data)
        with dotwise.enabled("tf32"):
            assert_same_bits(functional.linear(*data), expected)
        for precision, dtype in {None: torch.bfloat16, "highest": torch.float32}.items():
            compiled = torch.compile(dotwise.linear, backend="aot_eager", fullgraph=True)
            assert compiled(*data, precision=precision).dtype == dtype


def test_torch_compile_makes_one_graph_for_every_size(linear, data):
    torch.compiler.reset()
    (x, weight, bias), backend = data, "inductor" if data[0].is_cuda else "aot_eager"
    compiled = torch.compile(lambda *t: linear(*t).relu(), backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (x, x.repeat(3, 5, 1)):
            ours = gradients(compiled, rows, weight * LOST, bias)
            expected = exactly(lambda f, *t: gradients(lambda *u: f(*u).relu(), *t), rows, weight, bias)
            torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize("feature", ["vmap", "grad", "per-sample-grad", "jvp"])
def test_torch_compile_takes_torch_func_inside(linear, data, feature):
    torch.compiler.reset()
    compiled = torch.compile(FEATURES[feature], backend="aot_eager", fullgraph=True)
    ours = compiled(linear, data[0], data[1] * LOST, data[2])
    torch.testing.assert_close(ours, exactly(FEATURES[feature], *data), rtol=0, atol=0)


def test_torch_compile_takes_vectors_out_and_other_dtypes(where):
    def products(a, v, out):
        dotwise.matmul(a, a, precision="tf32", out_dtype=torch.float16, out=out)
        return (
            dotwise.matmul(v, a),
            dotwise.matmul(a, v),
            dotwise.matmul(v, v),
            dotwise.matmul(a.double(), a.double()),
        )

    a, v = whole(4, 4, device=where).detach(), whole(4, device=where).detach()
    outs = torch.empty(2, 4, 4, dtype=torch.float16, device=where)
    ours = torch.compile(products, backend="aot_eager", fullgraph=True)(a, v, outs[0])
    torch.testing.assert_close((ours, outs[0]), (products(a, v, outs[1]), outs[1]), rtol=0, atol=0)


def test_torch_compile_does_not_trace_the_drop_ins_own_code(data):
    torch.compiler.reset()
    graphs = []

    @torch.compiler.disable(recursive=False)
    def untraced(x, weight):
        return x @ weight

    with dotwise.enabled("tf32"):
        compiled = torch.compile(
            lambda *t: untraced(*t), backend=lambda graph, _: graphs.append(graph) or graph
        )
        assert_same_bits(compiled(data[0], data[1] * LOST), untraced(*data[:2]))
    assert not graphs


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_at_another_size(linear, data, strict):
    class Layer(torch.nn.Module):
        def forward(self, x, weight, bias):
            return linear(x, weight, bias)

    sizes = ({0: torch.export.Dim("batch")}, None, None)
    program = torch.export.export(
        Layer(), tuple(data), dynamic_shapes=sizes, strict=strict
    ).run_decompositions()
    x, weight, bias = data[0].repeat(2, 1, 1), *data[1:]
    ours = gradients(program.module(), x, weight * LOST, bias)
    torch.testing.assert_close(ours, exactly(gradients, x, weight, bias), rtol=0, atol=0)


@pytest.mark.parametrize("precision", [None, "fp16x3"])
@pytest.mark.parametrize(
    "shapes", [((3, 4), (4, 5)), ((2, 1, 3, 4), (2, 4, 5)), ((3, 4), (2, 4, 5))], ids=str
)
def test_the_operator_passes_opcheck(where, shapes, precision):
    a, b = (whole(*shape, device=where) for shape in shapes)
    assert set(torch.library.opcheck(custom_op.operator, (a, b, precision)).values()) == {"SUCCESS"}


def test_several_threads_can_be_the_first_to_use_a_shape(kernels, linear):
    def run(rows):
        x, weight = whole(rows, 24, device=kernels).detach(), whole(7, 24, device=kernels).detach()
        return torch.equal(linear(x, weight * LOST), (x.double() @ weight.double().T).float())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, [5, 5, 6, 6, 5, 6, 7, 8]))


@pytest.mark.gpu
def test_a_cuda_graph_and_a_side_stream_take_a_training_step(linear, data):
    x, weight, bias = data
    given, stream, graph = torch.zeros_like(x), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        on_the_side = gradients(linear, x, weight * LOST, bias)
    with torch.cuda.graph(graph):
        replayed = gradients(linear, given, weight * LOST, bias)
    given.copy_(x)
    graph.replay()
    expected = exactly(gradients, *data)
    torch.testing.assert_close((on_the_side, replayed), (expected, expected), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_other_than_the_current_one(linear, data):
    assert_exact_but_for_what_tf32_drops(gradients, linear, *(x.to("cuda:1") for x in data))
    assert torch.cuda.current_device() == 0


def test_a_level_holds_on_a_subclass_that_the_kernels_cannot_read():
    class Marked(torch.Tensor):
        pass

    a, b = torch.randn(2, 8, 8)
    result = dotwise.matmul(a.as_subclass(Marked), b, precision="highest")
    assert isinstance(result, Marked)
    assert_matmul_close(result.as_subclass(torch.Tensor), a, b, precision="highest")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: dotwise.matmul(x, 2.0, out_dtype=torch.float16), TypeError, "b must be a torch.Tensor"),
        (lambda x: dotwise.linear(x, x, 1.0), TypeError, "bias must be a torch.Tensor"),
        (lambda x: dotwise.matmul(x, x[:3]), ValueError, "inner sizes 4 and 3 differ"),
        (lambda x: dotwise.matmul(x, x, precision="fp16x4"), ValueError, "unknown precision"),
        (
            lambda x: dotwise.matmul(x.double(), x.double(), precision="tf32"),
            TypeError,
            "takes dense torch.float32",
        ),
    ],
)
def test_a_wrong_call_gets_the_same_error_under_a_transform(call, error, words):
    with pytest.raises(error, match=words):
        func.vmap(call)(torch.ones(2, 4, 4))
