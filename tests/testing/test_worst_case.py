"""`error_bound` holds for every input, and some input comes near it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dotwise import emulate
from dotwise.emulate.operands import read_operands
from dotwise.emulate.product import as_host
from dotwise.emulate.targets import MODELLED_TARGETS
from dotwise.numerics.schemes import SCHEMES
from dotwise.testing import assert_matmul_close, error_bound
from tests.support import INF, LARGEST, assert_within_hosts_bound

UNITS = ["sm_70", "sm_80", "sm_90", "gfx90a", "gfx942"]
MODES = [*((name, torch.float32) for name in SCHEMES), ("ieee", torch.float16), ("ieee", torch.bfloat16)]


def targets(precision):
    return [
        name
        for name in UNITS
        if not precision.startswith("fp16") or MODELLED_TARGETS[name].runs(SCHEMES[precision])
    ]


@st.composite
def matrices(draw, shape):
    """Any floats at all, or dense ones whose exponents spread around any level."""
    if draw(st.booleans()):
        values = st.floats(width=32, allow_nan=draw(st.booleans()))
        return torch.from_numpy(draw(arrays(np.float32, shape, elements=values)))
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    level, spread = (
        draw(st.sampled_from([0, 0, -14, -63, -120, 60, 125])),
        draw(st.sampled_from([0, 3, 13, 40])),
    )
    digits = draw(
        st.sampled_from([random.normal(size=shape), 1 + random.random(shape), np.full(shape, 2 - 2.0**-10)])
    )
    return torch.tensor(digits * 2.0 ** (level - random.integers(0, spread + 1, shape))).float()


@st.composite
def operands(draw):
    k = draw(st.integers(1, 70))
    return draw(matrices((6, k))), draw(matrices((k, 5))), draw(st.none() | matrices((6, 5)))


@pytest.mark.parametrize(("precision", "dtype"), MODES, ids=str)
@settings(max_examples=40)
@given(operands())
def test_no_emulated_scheme_exceeds_its_bound(precision, dtype, drawn):
    a, b, c = drawn[0].to(dtype), drawn[1].to(dtype), drawn[2]
    bound, exact = (
        error_bound(a, b, precision=precision, c=c),
        a.double() @ b.double() + (0 if c is None else c),
    )
    for target in targets(precision):
        actual = emulate.matmul(a, b, c, target=target, precision=precision)
        assert ((actual - exact).abs() <= bound)[bound.isfinite()].all(), target
        assert_matmul_close(actual, a, b, precision=precision, c=c, statistical=False)


@pytest.mark.parametrize("precision", SCHEMES)
@settings(max_examples=25)
@given(operands())
def test_matmul_stays_within_its_bound_on_every_tensor_core(precision, drawn):
    a, b, scheme = *drawn[:2], SCHEMES[precision]
    for target in (each for each in map(MODELLED_TARGETS.get, UNITS) if each.runs(scheme)):
        actual = torch.from_numpy(as_host(read_operands(a, b, None, scheme), target, scheme)[0])
        assert_within_hosts_bound(actual, a, b, precision, may_overflow=precision == "ieee")


def hard_inputs(k, dtype):
    """Equal values that the pieces hold worst, and one large term before many that are each just lost."""
    equal = torch.linspace(1, 1.02, 300)[:, None, None].expand(-1, 1, k)
    small = torch.exp2(-torch.arange(22, 32) / 2)[:, None, None].repeat(1, 1, k) * (1 - 2.0**-8)
    small[..., 0] = 1
    return torch.cat([equal, small]).to(dtype)


@pytest.mark.parametrize("k", [16, 64, 1024])
@pytest.mark.parametrize(("precision", "dtype"), MODES, ids=str)
def test_a_constructed_input_comes_within_a_factor_of_eight(precision, dtype, k):
    x = hard_inputs(k, dtype)
    error = emulate.matmul(x, x.mT, target="sm_80", precision=precision) - x.double() @ x.double().mT
    assert 1 / 8 < (error.abs() / error_bound(x, x.mT, precision=precision)).max() <= 1


def test_for_float32_it_is_the_textbook_bound_in_the_callers_kind_of_array():
    a, b = np.random.default_rng(0).normal(size=(2, 2, 64, 64)).astype(np.float32)
    bound = error_bound(a, b[0], precision="highest")
    assert isinstance(bound, np.ndarray)
    np.testing.assert_allclose(bound, 64 * 2.0**-24 * (abs(a).astype(float) @ abs(b[0])), rtol=2.0**-45)


def test_the_bound_is_inf_only_where_the_result_need_not_be_finite():
    a = torch.tensor([[INF, 1], [LARGEST, -LARGEST], [1, 2]])
    assert error_bound(a, torch.ones(2), precision="ieee").isinf().tolist() == [True, True, False]
    assert error_bound(a, torch.ones(2), precision="fp16x3").isinf().tolist() == [True, False, False]
