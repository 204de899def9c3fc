"""The kernels compile for each target, fit its shared memory, and use its tensor cores."""

import pytest

pytest.importorskip("triton", minversion="3.6")

from tests.ops.conv.compiling import (
    compile_direct,
    compile_kernel,
    describe_portable_stores,
    describe_stem_loads,
)
from tests.ops.gemm.test_compile import fastest
from tests.support import on_oldest


@pytest.mark.parametrize("kind", ["images", "weight"])
@pytest.mark.parametrize("target", [on_oldest("sm_90"), on_oldest("sm_80"), "sm_100", "gfx942", "gfx950"])
def test_the_products_run_on_the_tensor_cores(compiler, target, kind):
    assert compiler(compile_kernel, target, kind, kind) & fastest(target, "fp16")


@pytest.mark.parametrize(
    ("target", "kernel", "kind"),
    [
        ("sm_80", "prepare", "images"),
        on_oldest("sm_80", "split", "images"),
        ("sm_80", "guard", "weight"),
        ("gfx942", "split", "weight"),
        ("gfx942", "guard", "images"),
        ("gfx942", "reduce", "weight"),
    ],
)
def test_the_others_compile(compiler, target, kernel, kind):
    assert compiler(compile_kernel, target, kernel, kind)


@pytest.mark.parametrize(
    "case",
    [on_oldest(("sm_90", 8, 1)), ("gfx942", 8, 2), on_oldest(("sm_80", 1, 2)), ("sm_89", 1, 2)],
    ids=str,
)
def test_the_direct_kernels_compile(compiler, case):
    assert compiler(compile_direct, *case)


ALONG_PIXELS = {("[1, 1]", "[32, 1]")}


@pytest.mark.oldest_triton
def test_the_direct_weight_gradient_loads_along_the_pixels_into_swizzled_tiles(compiler):
    layouts, phases = compiler(describe_stem_loads)
    assert layouts == ALONG_PIXELS
    assert min(phases) > 1


def test_the_portable_kernel_stores_along_the_pixels_if_the_channels_come_first(compiler):
    assert compiler(describe_portable_stores) == ALONG_PIXELS
