import pytest
import torch

import dotwise
from dotwise.numerics.schemes import BF16, FP16X3, SCHEMES, TF32
from dotwise.split.host import cut, power_of_two, round_to, row_statistics
from tests.support import assert_same_bits


def test_rounding_to_bfloat16_is_pytorchs_on_both_sides_of_every_tie():
    ties = (torch.arange(0x7F7F, dtype=torch.int32) << 16) + 0x8000
    x = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    x = torch.cat([x, -x])
    assert_same_bits(round_to(x, BF16, "even"), x.bfloat16().float())


@pytest.mark.parametrize(("rounding", "expected"), [("truncate", 1), ("even", 1), ("away", 1 + 2**-10)])
def test_a_tie_in_tf32(rounding, expected):
    assert round_to(torch.tensor(-(1 + 2**-11)), TF32, rounding) == -expected


@pytest.mark.parametrize(
    ("scheme", "expected"), [("tf32", 1), ("tf32rn", 1 + 2**-10), ("fp16x1", 1 + 3 * 2**-12)]
)
def test_only_the_float16_schemes_make_a_single_term_exact(device, scheme, expected):
    a, b = torch.tensor([[[1 + 3 * 2**-12]], [[1]]], device=device)
    assert dotwise.matmul(a, b, precision=scheme) == expected


@pytest.mark.parametrize(("scheme", "error"), [(FP16X3, 2**-23), (SCHEMES["bf16x6"], 0)])
def test_the_pieces_hold_as_many_bits_as_the_bound_assumes(scheme, error):
    x = torch.arange(2**23, 2**23 + 2**18).float()[None]
    shift = row_statistics(x, scheme, 2**16).shift
    assert error / 2 <= ((sum(cut(x, shift, scheme)) / power_of_two(shift) - x).abs() / x).max() <= error
