"""The kernels compile for each target, fit its shared memory, and use its tensor cores.

The plain ones for sm_90 are left to the GPU tests, which run them. sm_120 has sm_80's instructions and less
shared memory, so the largest schemes are compiled for it alone.
"""

import pytest

from dotwise.hardware import TARGETS
from dotwise.numerics.schemes import SCHEMES

pytest.importorskip("triton", minversion="3.6")

from tests.ops.gemm.compiling import (
    compile_gather,
    compile_grouped,
    compile_narrow_guard,
    compile_plain,
    compile_presplit_specialised,
    compile_recompute,
    compile_streamed_specialised,
)
from tests.support import on_oldest


def fastest(target, type):
    """The matrix instructions for that type of the target's newest family."""
    known = [each for each in TARGETS[target].instructions if each.type == type]
    return {each.name for each in known if each.family == known[0].family}


@pytest.mark.parametrize("target", ["sm_80", on_oldest("sm_100"), "gfx942", "gfx950"])
def test_the_kernels_that_every_plan_shares_compile(compiler, target):
    for kernel in ("dotwise_split", "dotwise_reduce"):
        assert compiler(compile_plain, target, "split-k", kernel), kernel


@pytest.mark.parametrize("target", [on_oldest("sm_100"), "gfx950"])
def test_the_guard_compiles(compiler, target):
    assert compiler(compile_plain, target, "split-k", "dotwise_guard")


@pytest.mark.parametrize("target", [on_oldest("sm_80"), "sm_120", on_oldest("sm_100"), "gfx942"])
def test_a_levels_guard_recomputes_on_the_tensor_cores_wherever_that_fits(compiler, target):
    """It holds all that the plain guard does."""
    offered, found = compiler(compile_recompute, target)
    assert found & fastest(target, "bf16") if offered else "columns of tensor memory" in found


@pytest.mark.parametrize(
    ("target", "plan"),
    [
        *(on_oldest(target, "presplit") for target in ("sm_80", "sm_100", "gfx942")),
        ("gfx950", "presplit"),
        *((target, "streamed-split-k") for target in ("sm_80", "sm_100", "gfx942")),
        *((target, "short") for target in ("sm_80", "sm_100")),
        ("sm_100", "streamed-short"),
    ],
)
def test_fp16x3_runs_on_the_tensor_cores(compiler, target, plan):
    instructions = compiler(compile_plain, target, plan)
    assert instructions & fastest(target, "fp16")
    assert any("cp.async.bulk.tensor" in name for name in instructions) == TARGETS[target].descriptors


@pytest.mark.parametrize("target", ["sm_100", "sm_120", "gfx90a", "gfx942", "gfx950"])
def test_the_largest_schemes_of_the_other_formats_compile(compiler, target):
    for scheme in filter(TARGETS[target].runs, (SCHEMES["bf16x6"], SCHEMES["tf32x3"])):
        assert compiler(compile_plain, target, scheme.name) & fastest(target, scheme.format.name), scheme.name
    reduced = {each.name for each in TARGETS[target].instructions if each.type != "fp32"}
    assert not compiler(compile_plain, target, "ieee") & reduced


@pytest.mark.parametrize(("target", "scheme"), [("sm_120", "tf32x3"), ("gfx90a", "bf16x6")])
def test_the_split_pass_of_the_other_formats_compiles(compiler, target, scheme):
    assert compiler(compile_plain, target, scheme, "dotwise_split")


@pytest.mark.parametrize(
    "plan", [on_oldest(("fp16x3", False, False)), ("fp16x3", True, True), ("fp16x1", False, False)], ids=str
)
def test_the_specialised_presplit_kernel_compiles_for_hopper(compiler, plan):
    instructions = compiler(compile_presplit_specialised, *plan)
    assert instructions & fastest("sm_90", "fp16")
    assert any(name.startswith("setmaxnreg") for name in instructions)


@pytest.mark.parametrize(
    "plan",
    [
        on_oldest(("fp16x3", False, True, False)),
        ("fp16x1", True, False, True),
        ("fp16x3", False, False, False, 256),
    ],
    ids=str,
)
def test_the_specialised_streamed_kernel_compiles_for_hopper(compiler, plan):
    assert compiler(compile_streamed_specialised, *plan) & fastest("sm_90", "fp16")


@pytest.mark.parametrize(
    ("target", "load", "store"),
    [("sm_90", "ld.global.v4", "st.global.v4"), ("gfx942", "global_load_dwordx4", "global_store_dwordx4")],
)
def test_the_gather_reads_and_writes_whole_vectors(compiler, target, load, store):
    instructions = " ".join(compiler(compile_gather, target))
    assert load in instructions
    assert store in instructions


@pytest.mark.parametrize("target", [on_oldest("sm_80"), "gfx942"])
def test_the_guard_of_16_bit_operands_compiles(compiler, target):
    assert compiler(compile_narrow_guard, target)


@pytest.mark.parametrize(("target", "grouped"), [("sm_80", "m"), ("sm_100", "k"), ("gfx942", "m")])
def test_a_grouped_product_runs_on_the_tensor_cores(compiler, target, grouped):
    assert compiler(compile_grouped, target, grouped) & fastest(target, "fp16")
