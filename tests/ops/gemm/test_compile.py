"""The kernels compile for each target, fit its shared memory, and use its matrix unit."""

import pytest

from dotwise.hardware import TARGETS
from dotwise.numerics.schemes import SCHEMES

pytest.importorskip("triton", minversion="3.6")

from tests.ops.gemm.compiling import (
    compile_fused,
    compile_gather,
    compile_specialised,
    instructions_and_shared_memory,
)


def compile_for(compiler, target, plan):
    instructions, shared_memory = compiler(instructions_and_shared_memory, target, plan)
    assert shared_memory <= TARGETS[target].shared_memory
    return instructions


def fastest(target, type):
    """The matrix instructions for that type of the target's newest family."""
    known = [each for each in TARGETS[target].instructions if each.type == type]
    return {each.name for each in known if each.family == known[0].family}


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942", "gfx950"])
def test_fp16x3_runs_on_the_matrix_unit(compiler, target):
    for plan in ["presplit", "streamed-split-k"] + ["short", "streamed-short"] * bool(TARGETS[target].rates):
        instructions = compile_for(compiler, target, plan)
        assert instructions & fastest(target, "fp16"), plan
        assert any("cp.async.bulk.tensor" in name for name in instructions) == TARGETS[target].descriptors, (
            plan
        )


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx950"])
def test_the_largest_schemes_of_the_other_formats_do_too(compiler, target):
    for scheme in filter(TARGETS[target].runs, (SCHEMES["bf16x6"], SCHEMES["tf32x3"])):
        assert compile_for(compiler, target, scheme.name) & fastest(target, scheme.format.name), scheme.name
    reduced = {each.name for each in TARGETS[target].instructions if each.type != "fp32"}
    assert not compile_for(compiler, target, "ieee") & reduced


@pytest.mark.parametrize(
    "plan", [("fp16x3", False, False), ("fp16x3", True, True), ("fp16x1", False, False)], ids=str
)
def test_the_specialised_kernel_compiles_for_hopper_and_takes_what_the_driver_is_given(compiler, plan):
    instructions, shared_memory = compiler(compile_specialised, *plan)
    assert shared_memory <= TARGETS["sm_90"].shared_memory
    assert instructions & fastest("sm_90", "fp16")
    assert any(name.startswith("setmaxnreg") for name in instructions)


@pytest.mark.parametrize(
    "plan",
    [("fp16x3", False, True, False), ("fp16x3", True, False, False), ("fp16x1", True, False, True)],
    ids=str,
)
def test_so_does_the_fused_kernel(compiler, plan):
    instructions, shared_memory = compiler(compile_fused, *plan)
    assert shared_memory <= TARGETS["sm_90"].shared_memory
    assert instructions & fastest("sm_90", "fp16")


@pytest.mark.parametrize(
    ("target", "load", "store"),
    [("sm_90", "ld.global.v4", "st.global.v4"), ("gfx942", "global_load_dwordx4", "global_store_dwordx4")],
)
def test_the_gather_reads_and_writes_whole_vectors(compiler, target, load, store):
    instructions = " ".join(compiler(compile_gather, target))
    assert load in instructions
    assert store in instructions
