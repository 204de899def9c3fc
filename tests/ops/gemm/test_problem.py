import torch

from dotwise.ops.gemm.problem import describe
from dotwise.runtime.shapes import Strided


def problem(a, b):
    return describe(Strided(a.shape, a.stride()), Strided(b.shape, b.stride()))


def test_a_batch_against_one_weight_is_one_tall_matrix():
    found = problem(torch.empty(2, 3, 5, 7), torch.empty(7, 4))
    assert (found.batch, found.a.rows) == ((1,), 30)


def test_contiguous_batch_dimensions_merge_and_permuted_ones_stay_apart():
    keys = torch.empty(2, 3, 7, 4)
    assert problem(torch.empty(2, 3, 5, 7), keys).batch == (6,)
    assert problem(torch.empty(2, 5, 3, 7).transpose(1, 2), keys).batch == (2, 3)


def test_a_broadcast_operand_counts_once():
    found = problem(torch.empty(5, 7).expand(9, 5, 7), torch.empty(9, 7, 4))
    assert (found.elements(found.a), found.elements(found.b)) == (5 * 7, 9 * 7 * 4)
