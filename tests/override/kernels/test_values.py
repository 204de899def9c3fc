"""The values of other libraries' kernels under a named precision: on the GPU, or else on the emulator."""

from contextlib import ExitStack

import pytest
import torch

import dotwise
from dotwise.hardware import toolchain
from dotwise.numerics.bounds import U
from dotwise.testing import assert_matmul_close
from tests.override.kernels import library
from tests.support import DEVICE, assert_same_bits, setting

pytestmark = pytest.mark.oldest_triton


@pytest.fixture(autouse=True)
def _with_tf32(request):
    with ExitStack() as stack:
        if toolchain.interpreting():
            from dotwise.emulate.libraries import serving_libraries

            request.getfixturevalue("emulating")("sm_90")
            stack.enter_context(serving_libraries(toolchain.imitation.target))
        elif not dotwise.is_tf32_supported(DEVICE):
            pytest.skip("needs a GPU with TF32")
        yield


@pytest.fixture
def operands():
    return torch.randn(32, 64, device=DEVICE), torch.randn(64, 32, device=DEVICE)


def assert_is_coarse(actual, a, b):
    with pytest.raises(AssertionError, match="outside the"):
        assert_matmul_close(actual, a, b, precision="highest")


@pytest.mark.parametrize("way", ["bare", "aliased", "in a helper", "allowed", "tf32", "bf16x3"])
def test_a_coarse_dot_is_raised_in_the_block_and_has_its_old_bits_afterwards(operands, way):
    before = library.run(*operands, way)
    with dotwise.enabled("highest"):
        raised = library.run(*operands, way)
    assert_matmul_close(raised, *operands, precision="highest")
    assert not torch.equal(raised, before)
    assert_same_bits(library.run(*operands, way), before)


@pytest.mark.parametrize("way", ["ieee", "forbidden", "tl_dot", "float16", "tf32x3"])
def test_any_other_dot_keeps_its_bits(operands, way):
    before = library.run(*operands, way)
    with dotwise.enabled("highest"):
        assert_same_bits(library.run(*operands, way), before)


@pytest.mark.parametrize(
    ("precision", "ops", "is_raised"),
    [
        (None, None, False),
        ("high", None, False),
        ("bf16x3", None, False),
        ("highest", ["matmul", "attention"], False),
        ("highest", ["kernels"], True),
        ("fp16x3", None, True),
        ("ieee", None, True),
    ],
)
def test_only_float32s_accuracy_for_kernels_raises_a_dot(operands, precision, ops, is_raised):
    with dotwise.enabled("highest"):
        raised = library.run(*operands)
    expected = raised if is_raised else library.run(*operands)
    with dotwise.enabled(precision, ops=ops):
        assert_same_bits(library.run(*operands), expected)


def test_our_own_tf32_kernels_keep_their_bits(operands):
    before = dotwise.matmul(*operands, precision="tf32")
    with dotwise.enabled("highest"):
        assert_same_bits(dotwise.matmul(*operands, precision="tf32"), before)


def test_an_autotuned_kernel_is_raised(operands):
    tuned = library.make_tuned()
    assert_is_coarse(library.run(*operands, kernel=tuned), *operands)
    with dotwise.enabled("highest"):
        raised = library.run(*operands, kernel=tuned)
    assert_matmul_close(raised, *operands, precision="highest")


def test_an_assigned_precision_decides_inside_its_module_alone(operands):
    fine, coarse = library.Layer(), library.Layer()
    with dotwise.assign(fine, {"*": "highest"}), dotwise.assign(coarse, {"*": "high"}):
        inside, outside = fine(*operands), library.run(*operands)
        with dotwise.enabled("highest"):
            overruled = coarse(*operands)
    assert_matmul_close(inside, *operands, precision="highest")
    assert_is_coarse(outside, *operands)
    assert_same_bits(overruled, outside)


def test_a_backward_pass_after_the_block_is_raised_too():
    a, b, gradient = torch.randn(3, 32, 32, device=DEVICE)
    a.requires_grad_()
    with dotwise.enabled("highest"):
        inside = library.Product.apply(a, b)
    outside = library.Product.apply(a, b)
    assert_matmul_close(*torch.autograd.grad(inside, a, gradient), gradient, b, precision="highest")
    assert_is_coarse(*torch.autograd.grad(outside, a, gradient), gradient, b)


def test_a_raised_dot_keeps_inf_the_largest_floats_and_subnormals():
    a, b = torch.zeros(32, 64, device=DEVICE), torch.eye(64, 32, device=DEVICE)
    b[32:] = 2.0**100 * torch.eye(32, device=DEVICE)
    a[0, 0], a[1, 1], a[2, 34] = torch.finfo().min, torch.inf, 3 * 2.0**-149
    with dotwise.enabled("highest"):
        raised = library.run(a, b)
    torch.testing.assert_close(raised, (a.double() @ b.double()).float(), rtol=0, atol=0, equal_nan=True)


def assert_as_right_as_float32(actual, function, *inputs):
    """The error is at most twice that of PyTorch's float32, or twice one rounding."""
    with setting("highest"):
        exact, theirs = function(*(x.double() for x in inputs)), function(*inputs)
    assert (actual - exact).norm() <= 2 * max((theirs - exact).norm(), U * exact.norm())


@pytest.mark.parametrize(
    ("channels", "block", "warps"),
    [
        (32, 32, 4),
        *(
            pytest.param(channels, block, warps, marks=pytest.mark.gpu)
            for channels in (16, 64, 128)
            for block, warps in ((16, 4), (64, 4), (64, 8), (128, 8))
        ),
    ],
)
def test_a_loop_of_chained_dots_has_float32s_error(channels, block, warps):
    q, k, v = torch.randn(3, 4 * block, channels, device=DEVICE) / 2
    with dotwise.enabled("highest"):
        raised = library.attention(q, k, v, block, num_warps=warps, num_stages=1 if block == 128 else 3)
    assert_as_right_as_float32(raised, lambda q, k, v: (q @ k.T).softmax(1) @ v, q, k, v)


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_raised_kernel(operands):
    with dotwise.enabled("highest"):
        library.run(*operands)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = library.run(*operands)
    graph.replay()
    assert_matmul_close(result, *operands, precision="highest")


@pytest.mark.gpu
@pytest.mark.parametrize("function", [library.run, torch.mm], ids=["a user's kernel", "a template"])
def test_a_function_that_was_compiled_earlier_is_raised_in_the_block_alone(function):
    a, b = torch.randn(64, 1024, device=DEVICE), torch.randn(1024, 64, device=DEVICE)
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    compiled = torch.compile(
        lambda a, b: function(a, b), options=options | {"test_configs.max_mm_configs": 1}
    )
    a = a if function is library.run else a.repeat(16, 1)
    b = b if function is library.run else b.repeat(1, 16)
    with setting("high"):
        before = compiled(a, b)
        with dotwise.enabled("highest"):
            raised = compiled(a, b)
        after = compiled(a, b)
    assert_is_coarse(before, a, b)
    assert_matmul_close(raised, a, b, precision="highest")
    assert_same_bits(after, before)
