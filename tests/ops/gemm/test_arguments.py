import re

import pytest
import torch

import dotwise

A, B = torch.ones(2, 3), torch.ones(3, 4)

BAD_CALLS = [
    ((A, B), {"precision": "fp16x4"}, ValueError, "'fp16x4'"),
    ((A, B), {"precision": ["high"]}, TypeError, "['high']"),
    ((A, B), {"precision": torch.float32}, TypeError, "torch.float32"),
    ((A.numpy(), B), {}, TypeError, "a must be a torch.Tensor, not ndarray"),
    ((A, None), {}, TypeError, "b must be a torch.Tensor, not NoneType"),
    ((A, A), {}, ValueError, "(2, 3) and (2, 3): the inner sizes 3 and 2"),
    ((A, torch.ones(4)), {}, ValueError, "the inner sizes 3 and 4"),
    ((A, torch.tensor(1.0)), {}, ValueError, "at least one dimension"),
    ((A.expand(5, 2, 3), B.expand(7, 3, 4)), {}, ValueError, "(5, 2, 3) and (7, 3, 4): the batch"),
    ((A, B.double()), {}, TypeError, "a is torch.float32 but b is torch.float64"),
    ((A, B.to("meta")), {}, ValueError, "a is on cpu but b is on meta"),
    ((A.double(), B.double()), {"precision": "fp16x3"}, TypeError, "not torch.float64"),
    ((A.half(), B.int()), {}, TypeError, "b is torch.int32"),
    ((A.double(), B.bfloat16()), {}, TypeError, "a is torch.float64"),
    ((A.half(), None), {"precision": "fp16x3"}, TypeError, "b must be a torch.Tensor"),
    ((A.to_sparse(), B), {"precision": "tf32"}, TypeError, "not torch.sparse_coo"),
]


@pytest.mark.parametrize(
    ("operands", "options", "error", "words"), BAD_CALLS, ids=[row[3] for row in BAD_CALLS]
)
def test_a_bad_call_names_its_fault_and_leaves_out_alone(operands, options, error, words):
    out = torch.full((2, 4), 7.0)
    for function, extra in ((dotwise.matmul, {}), (dotwise.matmul, {"out": out}), (dotwise.explain, {})):
        with pytest.raises(error, match=re.escape(words)):
            function(*operands, **options, **extra)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("out", "options", "error", "words"),
    [
        (torch.zeros(4, 2), {}, ValueError, "out has shape (4, 2) but the result has shape (2, 4)"),
        (torch.zeros(2, 4).half(), {}, TypeError, "out is torch.float16 but the result is torch.float32"),
        (torch.zeros(2, 4), {"out_dtype": torch.int8}, TypeError, "unsupported out_dtype torch.int8"),
        (torch.zeros(2, 4), {"out_dtype": "float16"}, TypeError, "unsupported out_dtype 'float16'"),
        (torch.zeros(2, 4, requires_grad=True), {}, ValueError, "requires grad"),
    ],
)
def test_an_out_that_does_not_fit_is_refused_untouched(out, options, error, words):
    with pytest.raises(error, match=re.escape(words)):
        dotwise.matmul(A, B, out=out, **options)
    assert not out.any()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((A, B), ValueError, "x of shape (2, 3) does not fit a weight of shape (3, 4)"),
        ((A, B.T[None]), ValueError, "a weight of shape (1, 4, 3)"),
        ((A, B.T, torch.ones(3)), ValueError, "a bias of shape (3,)"),
        ((A, B.T, 1.0), TypeError, "bias must be a torch.Tensor, not float"),
        ((A, B.T, torch.ones(4).double()), TypeError, "bias is torch.float64"),
        ((A, [1.0]), TypeError, "weight must be a torch.Tensor, not list"),
    ],
)
def test_linear_speaks_of_its_own_arguments(arguments, error, words):
    with pytest.raises(error, match=re.escape(words)):
        dotwise.linear(*arguments)
