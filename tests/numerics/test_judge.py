import pytest
import torch

from dotwise.numerics.bounds import U
from dotwise.ops.gemm.problem import Addition
from dotwise.ops.gemm.reference import judge_product
from tests.support import INF, NAN

A, B = torch.tensor([[1.0, 2], [INF, 1], [2.0**127, 2.0**127]]), torch.tensor([[1.0, -1], [1, 0.5]])
"""The first row of the product is [3, 0], from terms of sizes 3 and 2. The others meet Inf, or overflow."""


@pytest.mark.parametrize(
    ("row", "share"), [([3, 0], 0), ([3 + 12 * U, 0], 4), ([3, -U], 0.5), ([NAN, 0], INF), ([3, -INF], INF)]
)
def test_an_error_is_measured_against_the_size_of_its_elements_terms(row, share):
    result = torch.tensor([row, [0, 0], [0, -(2.0**126)]])
    assert judge_product(A, B, Addition()).errors(result, U).share == pytest.approx(share)


def test_with_no_element_to_compare_there_is_no_figure():
    assert judge_product(A[1:2], B, Addition()).errors(torch.zeros(1, 2), U) is None


def test_a_narrow_result_is_allowed_one_rounding_and_no_more():
    judge = judge_product(torch.tensor([[2049.0]]), torch.ones(1, 1), Addition())
    shares = [judge.errors(torch.tensor([[x]]).half(), U).share for x in (2048, 2046)]
    assert shares[0] < 1 < shares[1]


def test_a_sample_holds_the_same_elements_of_the_operands_the_bias_and_the_result():
    a, b, c = (torch.randint(-9, 9, shape).float() for shape in [(9, 20, 4), (4, 6), (20, 1)])
    judge = judge_product(a, b, Addition(c, 2.0, -1.0), rows=5, matrices=3)
    assert judge.exact.shape == (3, 5, 6)
    assert judge.errors(2 * a @ b - c, 0) == (0, 0)
