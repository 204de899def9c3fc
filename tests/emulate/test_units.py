"""Each rule of each unit, on a sum that is worked out by hand."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dotwise import emulate
from dotwise.emulate.numbers import fma
from tests.support import INF, LARGEST

ULP = 2.0**-23


def dot(target, a, b=None, c=0.0, dtype=torch.bfloat16):
    a = torch.tensor(a, dtype=dtype)
    b = torch.ones_like(a) if b is None else torch.tensor(b, dtype=dtype)
    return emulate.matmul(a, b, torch.tensor(c), target=target, precision="tf32").item()


@pytest.mark.parametrize(
    ("target", "quarters", "eighths"),
    [("sm_80", 1, 1), ("sm_90", 1 + 2 * ULP, 1), ("gfx90a", 1 + 2 * ULP, 1)],
)
def test_how_small_a_term_still_counts(target, quarters, eighths):
    assert dot(target, [ULP / 4] * 8, c=1.0) == quarters
    assert dot(target, [ULP / 8] * 8, c=1.0) == eighths


def test_gfx942_sums_the_products_apart_from_the_accumulator_and_rounds_to_nearest():
    assert dot("gfx942", [ULP / 8] * 5, c=1.0) == 1 + ULP
    assert dot("gfx942", [ULP / 8] * 4, c=1.0) == 1


def test_gfx942_cuts_a_product_toward_zero_but_the_accumulator_downward():
    assert dot("gfx942", [1.0, -(2.0**-40)]) == 1
    assert dot("gfx942", [1.0], c=-(2.0**-40)) == 1 - ULP / 2


def test_gfx942_cuts_the_products_sum_downward_at_31_bits():
    assert dot("gfx942", [2.0**-24, 2.0**-31], c=1.0) == 1 + ULP
    assert dot("gfx942", [2.0**-24, 2.0**-32], c=1.0) == 1


def test_only_nvidia_keeps_a_product_that_float32_cannot_hold():
    given = ([2.0**127, -(2.0**127), 2.0**120], [4.0, 4.0, 1.0])
    assert dot("sm_80", *given) == 2.0**120
    assert np.isnan([dot("gfx942", *given), dot("gfx90a", *given)]).all()


def test_gfx90a_adds_in_pairs_and_in_groups_of_four():
    assert dot("gfx90a", [1.0, ULP / 2, ULP / 2, 0]) == 1
    assert dot("gfx90a", [1.0, 0, ULP / 2, ULP / 2]) == 1 + ULP
    assert dot("gfx90a", [0, 0, 0, ULP / 2, ULP / 2], c=1.0) == 1


@pytest.mark.parametrize(("target", "kept"), [("gfx90a", 0), ("gfx942", 1), ("sm_80", 1)])
def test_only_gfx90a_flushes_subnormals(target, kept):
    assert dot(target, [2.0**-20], dtype=torch.float16) == kept * 2.0**-20
    assert dot(target, [2.0**-70], [2.0**-70]) == kept * 2.0**-140


def test_nvidia_truncates_to_the_largest_float_and_overflows_only_past_it():
    assert dot("sm_90", [2.0**103], c=LARGEST) == LARGEST
    assert dot("sm_90", [2.0**104], c=LARGEST) == INF


floats = st.floats(-(2.0**60), 2.0**60, width=32)


@settings(max_examples=300)
@given(floats, floats, floats)
@example(1 + 2.0**-12, 1 + 2.0**-12, 2.0**-60)
@example(1 + 2.0**-12, 1 + 2.0**-12, -(2.0**-60))
@example(2.0**-75 * (1 + ULP), 2.0**-75 * (1 - ULP), 2.0**-127 + 2.0**-149)
def test_fma_gives_the_nearest_float_even_where_float64_would_round_onto_a_tie(a, b, c):
    exact, found = Fraction(a) * Fraction(b) + Fraction(c), fma(*np.float32([[a], [b], [c]]))[0]
    for neighbour in np.nextafter(found, np.float32([-INF, INF])):
        assert abs(Fraction(float(found)) - exact) <= abs(Fraction(float(neighbour)) - exact)
