"""What the compiling process is asked about the product's kernels."""

import warnings
from dataclasses import replace

import triton

from dotwise.hardware import TARGETS
from dotwise.hardware.toolchain import gpu_target
from dotwise.numerics.schemes import SCHEMES
from dotwise.ops.gemm.launches import Job
from dotwise.ops.gemm.plan import Split, fixed_plan, make_plan, make_streamed_specialised, with_recompute
from dotwise.ops.gemm.problem import Epilogue, describe
from dotwise.runtime.driver import can_launch
from dotwise.runtime.fallback import KernelError
from dotwise.runtime.launch import Argument
from dotwise.runtime.selfcheck import check_fit
from dotwise.runtime.shapes import Strided
from dotwise.tools.inspection.assembly import mnemonics
from tests.language.chaining import count_early_reads
from tests.support import plans_for

BIAS = Epilogue((0, 256, 1), bias_aligned=True, scaled=True)
SQUARE = describe(Strided((256, 1024), (1024, 1)), Strided((1024, 256), (256, 1)))
GRAM = describe(Strided((256, 1024), (1024, 1)), Strided((1024, 256), (1, 1024)))


def launch_of(kernel, plan, problem=SQUARE, epilogue=BIAS):
    """The one whose name starts with `kernel`, or the product's."""
    steps = Job(problem, plan, (256, 256), epilogue=epilogue).launches().steps
    return next(each for each in steps if each.name.startswith(kernel or plan.product_kernel))


def plain_plan(name, plan_name):
    target = TARGETS[name].without_gluon()
    return plans_for(target).get(plan_name) or fixed_plan(SCHEMES[plan_name], target)


def compiled(name, launch):
    """Its instructions, if it compiles silently, fits the target and takes what NVIDIA's driver is given."""
    with warnings.catch_warnings(), triton.knobs.nvidia.scope(), triton.knobs.compilation.scope():
        warnings.simplefilter("error")
        # Only Hopper's machine code is read, and optimising the others' takes a fifth of the time.
        triton.knobs.nvidia.disable_ptxas_opt = name != "sm_90"
        triton.knobs.compilation.disable_line_info = True
        kernel = launch.compile(gpu_target(name))
    assert kernel.metadata.enable_fp_fusion
    assert kernel.metadata.shared <= TARGETS[name].shared_memory
    check_fit(launch, kernel)
    if name == "sm_100" and "presplit" in launch.name:
        assert not count_early_reads(kernel)
    if "_specialised" in launch.name:
        # The assembler waits after every product of a loop that it cannot follow, which halves the speed.
        assert kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= kernel.asm["sass"].count("HGMMA") // 2
    assert can_launch(launch, kernel) == name.startswith("sm_")
    assert not can_launch(replace(launch, fixed=(*launch.fixed, Argument("i32", 0))), kernel)
    return mnemonics(kernel)


def compile_plain(name, plan_name, kernel=None):
    return compiled(name, launch_of(kernel, plain_plan(name, plan_name)))


def compile_recompute(name):
    """Whether a route recomputes tiles on that target, and the guard's instructions or its refusal."""
    plan = plain_plan(name, "recompute")
    offered, forced = bool(plan.recompute), with_recompute(plan, replace(TARGETS[name], instructions=()))
    try:
        return offered, compiled(name, launch_of("dotwise_guard", forced))
    except KernelError as error:
        return offered, str(error)


def compile_presplit_specialised(scheme, short, mirrored):
    plan = make_plan(Split.BEFOREHAND, SCHEMES[scheme], TARGETS["sm_90"], short, mirrored=mirrored)
    return compiled("sm_90", launch_of(None, plan, GRAM, Epilogue() if mirrored else BIAS))


def compile_streamed_specialised(scheme, short, both, swap_ab, columns=None):
    split = Split.BOTH_IN_KERNEL if both else Split.ONE_IN_KERNEL
    plan = make_streamed_specialised(split, SCHEMES[scheme], TARGETS["sm_90"], short, columns)
    return compiled("sm_90", launch_of(None, replace(plan, swap_ab=swap_ab)))


def compile_narrow_guard(name):
    return compiled(
        name, launch_of("dotwise_guard", plain_plan(name, "presplit"), SQUARE.with_elements("bf16", "fp16"))
    )


def compile_grouped(name, grouped):
    problem = SQUARE._replace(batch=(4,), grouped=grouped)
    return compiled(name, launch_of(None, fixed_plan(SCHEMES["fp16x3"], TARGETS[name]), problem, Epilogue()))


def compile_gather(name):
    problem = describe(Strided((16, 64, 64), (1, 1024, 16)), Strided((16, 64, 64), (4096, 64, 1)))
    plan = replace(plain_plan(name, "presplit"), gathered=problem.interleaved)
    return compiled(name, launch_of("dotwise_gather", plan, problem, Epilogue()))
