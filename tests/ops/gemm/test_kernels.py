"""Every kernel, forced by its plan, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dotwise
from dotwise.hardware import TARGETS
from dotwise.numerics.bounds import U, relative_bound
from dotwise.numerics.schemes import FP16X1, SCHEMES
from dotwise.ops.gemm import reference
from dotwise.ops.gemm.lookup import find_route
from dotwise.ops.gemm.pipeline import run
from dotwise.ops.gemm.plan import Split
from dotwise.ops.gemm.problem import Addition
from dotwise.testing import assert_matmul_close
from tests.support import (
    DEVICE,
    LAYOUTS,
    PLAN_NAMES,
    assert_same_bits,
    assert_within_hosts_bound,
    forced,
    get_plan,
    hopper_plans_for,
    on_gpu,
    run_plan,
)

each_plan = pytest.mark.parametrize("name", PLAN_NAMES)
BATCHES = [((), ()), ((), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (1, 2))]


@st.composite
def operands(draw, unit=1, batches=BATCHES):
    """Rows, columns, places along K and single values each get exponents of their own."""
    m, n, k = (unit * draw(st.integers(1, most // unit)) for most in (140, 140, 260))
    batches = draw(st.sampled_from(batches))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))

    def exponents(*shape):
        spread = draw(st.sampled_from([0, 0, 8, 25, 70]))
        return torch.randint(-spread, spread + 1, shape, generator=generator)

    def operand(batch, rows, along_k):
        shape = (*batch, rows, k)
        exponent = draw(st.integers(-130, 100)) + along_k + exponents(rows, 1) + exponents(*shape)
        values = torch.randn(shape, generator=generator).double() * torch.exp2(
            exponent.clamp(-155, 124).double()
        )
        return values.float() * (
            torch.rand(shape, generator=generator) < draw(st.sampled_from([1, 1, 0.5, 0.02]))
        )

    along_k = exponents(k)
    return operand(batches[0], m, along_k), operand(batches[1], n, -along_k).mT.contiguous()


layouts = st.sampled_from(list(LAYOUTS))


@each_plan
@settings(max_examples=8 if DEVICE.type == "cuda" else 5)
@given(operands(), layouts, layouts)
def test_any_shape_strides_and_range_stay_within_the_bound(kernels, name, pair, a_layout, b_layout):
    a, b = LAYOUTS[a_layout](pair[0].to(kernels)), LAYOUTS[b_layout](pair[1].to(kernels))
    plan = get_plan(name)
    in_float32 = plan.split is Split.NONE or plan.slices > 1
    assert_within_hosts_bound(run_plan(plan, a, b), a, b, plan.scheme.name, may_overflow=in_float32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", hopper_plans_for(TARGETS["sm_90"]))
@pytest.mark.parametrize("layouts", [("plain", "transposed"), ("transposed", "plain")], ids="-".join)
@settings(max_examples=40)
@given(operands(unit=8, batches=BATCHES[:-1]))
def test_any_range_stays_within_the_bound_in_the_specialised_streamed_kernel(name, layouts, pair):
    a, b = (LAYOUTS[layout](x.to(DEVICE)) for layout, x in zip(layouts, pair, strict=True))
    plan = get_plan(name)
    assert_within_hosts_bound(run_plan(plan, a, b), a, b, "fp16x3", may_overflow=plan.slices > 1)


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=5)
@given(operands())
def test_every_scheme_stays_within_its_bound(device, scheme, pair):
    a, b = (x.to(device) for x in pair)
    assert_within_hosts_bound(
        dotwise.matmul(a, b, precision=scheme), a, b, scheme, may_overflow=scheme == "ieee"
    )


@pytest.mark.parametrize("scheme", [name for name, scheme in SCHEMES.items() if scheme.pieces])
@pytest.mark.oldest_triton
def test_kernels_cut_the_same_pieces_as_the_reference(kernels, scheme):
    # Against two ones, each element is the sum of two values' pieces, which are added almost exactly.
    a = torch.rand(256, 2, device=kernels) + 1
    a[:, 1] = -1
    b = torch.ones(2, 16, device=kernels)
    expected = reference.multiply(a.cpu(), b.cpu(), SCHEMES[scheme])
    assert_same_bits(dotwise.matmul(a, b, precision=scheme).cpu(), expected)


@each_plan
@pytest.mark.oldest_triton
def test_aligned_operands_with_a_bias(kernels, name):
    a, b, bias = (torch.randn(shape, device=kernels) for shape in [(136, 200), (200, 144), (144,)])
    plan = get_plan(name)
    assert_matmul_close(run_plan(plan, a, b, bias), a, b, precision=plan.scheme.name, c=bias)


@pytest.mark.parametrize(
    "name", ["presplit", "split-k", "swapped", "streamed-split-k", on_gpu("hopper"), on_gpu("hopper-both")]
)
def test_one_piece_plans_keep_the_bound_of_rounded_tf32(kernels, name):
    a, b = torch.randn(136, 200, device=kernels), torch.randn(200, 144, device=kernels)
    a[:, 0], b[0] = 1e12, 0
    assert_matmul_close(run_plan(get_plan(name, FP16X1), a, b), a, b, precision="high")


@pytest.mark.parametrize("name", ["presplit", "streamed", "split-k", on_gpu("hopper-swapped")])
@pytest.mark.parametrize("out_dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_result_is_the_float32_one_rounded_once(kernels, name, out_dtype):
    a, b = torch.randn(136, 200, device=kernels), torch.randn(200, 144, device=kernels)
    a[5, 0], b[0] = 1e20, 0
    plan = get_plan(name)
    assert_same_bits(run_plan(plan, a, b, out_dtype=out_dtype), run_plan(plan, a, b).to(out_dtype))


@pytest.mark.parametrize("name", ["presplit", "swapped", "streamed-split-k", "fma"])
def test_batches_that_no_stride_can_merge_need_no_copy(kernels, name):
    a = torch.randn(2, 9, 2, 1, 140, device=kernels).permute(2, 0, 3, 1, 4)
    b = torch.randn(2, 1, 2, 140, 7, device=kernels)
    plan = get_plan(name)
    assert_matmul_close(run_plan(plan, a, b), a, b, precision=plan.scheme.name)


@pytest.mark.parametrize("name", ["presplit", "streamed"])
def test_tiles_in_more_than_one_band_are_all_written(kernels, name):
    a, b = torch.randn(1164, 64, device=kernels), torch.randn(64, 144, device=kernels)
    assert_matmul_close(run_plan(get_plan(name), a, b), a, b, precision="fp16x3")


@pytest.mark.parametrize("k", [1100, 2100, 4200])
def test_rows_longer_than_a_block_of_the_split_pass(kernels, k):
    a, b = torch.randn(8, k, device=kernels), torch.randn(k, 8, device=kernels)
    a[0, -1], b[-1, 1] = 1e9, 1e9
    a[1, :-1] = 0
    result = dotwise.matmul(a, b, precision="fp16x3")
    assert_matmul_close(result, a, b, precision="fp16x3")
    assert_same_bits(result[1], a[1, -1] * b[-1])


BIASES = {
    "row": lambda c: c[0, 0],
    "column": lambda c: c[0, :, :1],
    "scalar": lambda c: c[0, 0, 0],
    "whole": lambda c: c,
    "shared-transposed": lambda c: c[0].mT.contiguous().mT,
}


@pytest.mark.parametrize(
    ("name", "bias"),
    [(name, "whole") for name in ("presplit", "streamed", "swapped", "split-k", "fma")]
    + [("presplit", "column"), ("presplit", "scalar"), ("swapped", "row"), ("split-k", "shared-transposed")]
    + [on_gpu("hopper", "row"), on_gpu("hopper-swapped", "whole"), on_gpu("hopper-both", "column")],
)
@pytest.mark.oldest_triton
def test_alpha_beta_and_any_bias_are_applied_in_place_and_to_what_the_guard_redoes(kernels, name, bias):
    a, b, c = (torch.randn(shape, device=kernels) for shape in [(2, 130, 192), (2, 192, 36), (2, 130, 36)])
    # Row 129 must be redone, and row 1 has a single term.
    a[1, 129, 0], b[1, 0], a[0, 1, 1:] = 2.0**50, 0, 0
    plan, given = get_plan(name), BIASES[bias](c)
    expected = -0.5 * (a.double() @ b.double()) + 2 * given.double()
    assert run(forced(plan, a, b), a, b, Addition(given, -0.5, 2.0), torch.float32, c) is c
    bound = relative_bound(plan.scheme, 192) * 0.5 * (a.abs().double() @ b.abs().double())
    assert ((c - expected).abs() <= bound + U * (bound + expected.abs())).all()


@pytest.mark.parametrize("equation", ["ikc,jkc->cij", "kic,ckj->cij"])
@pytest.mark.parametrize(("channels", "depth"), [(8, 68), (9, 5)])
@pytest.mark.oldest_triton
def test_operands_with_their_channels_last_give_the_bits_of_contiguous_ones(
    kernels, equation, channels, depth
):
    sizes = {"c": channels, "i": 3, "j": 7, "k": depth}
    first, second = equation[:7].split(",")
    a = torch.einsum(f"{first}->cik", torch.randn([sizes[axis] for axis in first], device=kernels))
    b = torch.einsum(f"{second}->ckj", torch.randn([sizes[axis] for axis in second], device=kernels))
    a[0, 0, 0] = float("inf")
    assert find_route(a, b, "fp16x3").plan.gathered == ((0, 1) if second == "jkc" else (0,))
    result = dotwise.matmul(a, b, precision="fp16x3")
    assert_same_bits(result, dotwise.matmul(a.contiguous(), b.contiguous(), precision="fp16x3"))
