"""`emulate.matmul` as users call it."""

import time
import tracemalloc

import numpy as np
import pytest
import torch

from dotwise import emulate
from dotwise.numerics.schemes import SCHEMES
from tests.support import LAYOUTS, assert_same_bits, whole


def matmul(a, b, c=None, target="sm_90", precision="tf32", **options):
    return emulate.matmul(a, b, c, target=target, precision=precision, **options)


@pytest.mark.parametrize("precision", ["ieee", "bf16x3", "fp16x3"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(5,), (5,)],
        [(5,), (2, 5, 3)],
        [(2, 3, 5), (5,)],
        [(2, 1, 3, 17), (5, 17, 4)],
        [(70, 130), (130, 300)],
        [(5000, 1, 3), (3, 1)],
        [(0, 5), (5, 3)],
        [(3, 0), (0, 2)],
    ],
    ids=str,
)
def test_the_emulator_takes_the_shapes_of_torch_matmul(shapes, precision):
    a, b = (whole(*shape) for shape in shapes)
    expected = (a @ b).detach()
    c = whole(*expected.shape[-1:] or (1,)).reshape(expected.shape[-1:])
    assert torch.equal(matmul(a, b, c, precision=precision), expected + c)


@pytest.mark.parametrize("precision", SCHEMES)
def test_an_elements_bits_depend_on_its_own_row_and_column_alone(precision):
    a, b = torch.randn(2, 40, 150), torch.randn(150, 300)
    assert_same_bits(
        matmul(a, b, precision=precision)[1, 39, 299], matmul(a[1, 39], b[:, 299], precision=precision)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_and_pytorchs_settings_change_nothing(any_setting, layout):
    a, b = torch.randn(2, 20, 20)
    with torch.autocast("cpu"):
        assert_same_bits(matmul(LAYOUTS[layout](a), LAYOUTS[layout](b)), matmul(a, b))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "f2"])
def test_arrays_give_an_array_and_stay_as_they_were(dtype):
    a = np.random.default_rng(0).normal(size=(20, 20)).astype(dtype)
    a[0, 0], a.flags.writeable = np.inf, False
    result = matmul(a[::-1], a.T, a[1])
    x = torch.tensor(a.astype(a.dtype.name))
    assert isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, matmul(x.flip(0), x.T, x[1]).numpy())


def test_block_k_is_a_loop_of_dots():
    a, b, c = torch.randn(3, 48, 48)
    looped = matmul(a[:, 32:], b[32:], matmul(a[:, :32], b[:32], c, precision="tf32x3"), precision="tf32x3")
    assert_same_bits(matmul(a, b, c, precision="tf32x3", block_k=32), looped)
    assert not torch.equal(matmul(a, b, c, precision="tf32x3"), looped)


@pytest.mark.parametrize(
    ("target", "asked", "taken"),
    [("sm_70", "bf16x6", "ieee"), ("gfx90a", "tf32", "ieee"), ("gfx942", "tf32x3", "bf16x6")],
)
def test_a_precision_that_the_target_lacks_steps_up_as_in_tl_dot(target, asked, taken):
    a, b = torch.randn(2, 32, 32)
    assert_same_bits(matmul(a, b, None, target, asked), matmul(a, b, None, target, taken))


def test_two_types_are_both_widened():
    a, b = torch.randn(32, 32).half(), torch.randn(32, 32).bfloat16()
    assert_same_bits(matmul(a, b), matmul(a.float(), b.float()))


def test_a_tf32_product_of_256_cubed_takes_under_two_seconds():
    a, b = torch.randn(2, 256, 256)
    start = time.process_time()
    matmul(a, b, target="sm_80")
    assert time.process_time() - start < 2


@pytest.mark.parametrize("precision", ["tf32", "fp16x1"])
@pytest.mark.parametrize("grown", [(160, 256, 256), (16, 2560, 256), (16, 256, 2560)], ids=str)
def test_memory_beyond_the_result_stays_flat_as_a_size_grows_tenfold(grown, precision):
    def peak(m, n, k):
        a, b = torch.randn(m, k), torch.randn(k, n)
        tracemalloc.start()
        result = matmul(a, b, precision=precision)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most - result.nbytes

    assert peak(*grown) < min(2 * peak(16, 256, 256), 2**24)


A = torch.ones(4, 4)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"target": "h100"}, ValueError, "unknown target 'h100'; use one of sm_70, .*gfx942"),
        ({"target": "pvc"}, ValueError, "cannot emulate pvc: the order .* is unknown; use one of sm_70"),
        ({"target": "gfx1100", "precision": "ieee"}, ValueError, "cannot emulate gfx1100"),
        ({"target": "gfx950"}, ValueError, "cannot emulate gfx950"),
        ({"target": 90}, TypeError, "not 90; use one of sm_70"),
        ({"precision": "tf64"}, ValueError, "'tf64'.* use a level .*ieee, tf32, "),
        ({"precision": "fp16x3", "target": "gfx90a"}, ValueError, "cannot run on gfx90a; use ieee, "),
        (
            {"precision": "fp16x3", "a": A.half(), "b": A.half()},
            TypeError,
            "takes float32, not torch.float16",
        ),
        ({"precision": "fp16x3", "block_k": 32}, ValueError, "leave block_k out"),
        ({"block_k": 24}, ValueError, "multiple of 16, not 24"),
        ({"b": torch.ones(3, 4)}, ValueError, r"\(4, 4\) and \(3, 4\): the inner sizes 4 and 3 differ"),
        ({"c": torch.ones(3)}, ValueError, r"c has shape \(3,\); it must be the result's, \(4, 4\)"),
        ({"a": np.ones((4, 4))}, TypeError, "a is float64; convert it to one of bfloat16, float16, float32"),
        ({"a": [[1.0]]}, TypeError, "a must be a torch.Tensor or a NumPy array, not list"),
        ({"b": A.to_sparse()}, TypeError, "b must be a dense tensor"),
    ],
)
def test_a_wrong_call_is_told_what_would_work(change, error, words):
    with pytest.raises(error, match=words):
        matmul(**{"a": A, "b": A} | change)
