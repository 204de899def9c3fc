"""What the compiling process is asked about the host's kernels."""

from dataclasses import replace

import torch

from dotwise.hardware import TARGETS
from dotwise.numerics.schemes import SCHEMES
from dotwise.ops.gemm.launches import schedule
from dotwise.ops.gemm.plan import fixed_plan, make_fused, make_plan
from dotwise.ops.gemm.problem import Epilogue, Layout, describe
from dotwise.runtime.driver import lay_out
from dotwise.runtime.launch import Argument
from dotwise.runtime.pipeline import piece_type
from dotwise.tools.inspection.assembly import mnemonics
from dotwise.tools.inspection.compiled import gpu_target
from tests.support import plans_for

BIAS = Epilogue((0, 256, 1), bias_aligned=True, scaled=True)


def compile_plan(name, plan_name):
    target = TARGETS[name]
    problem = describe(Layout((256, 1024), (1024, 1)), Layout((1024, 256), (256, 1)))
    plan = plans_for(target).get(plan_name) or fixed_plan(SCHEMES[plan_name], target)
    steps = schedule(problem, plan, piece_type(plan.scheme.format), torch.float32, BIAS, (True, True))
    launches = list(filter(None, (steps.product, steps.split, steps.guard, steps.reduce)))
    kernels = [launch.compile(gpu_target(name)) for launch in launches]
    # Each of NVIDIA's can be launched through the driver.
    assert {bool(lay_out(*each)) for each in zip(launches, kernels, strict=True)} == {name.startswith("sm_")}
    return kernels


def compile_specialised(scheme, short, mirrored):
    problem = describe(Layout((256, 1024), (1024, 1)), Layout((1024, 256), (1, 1024)))
    plan = make_plan("presplit", SCHEMES[scheme], TARGETS["sm_90"], short, mirrored=mirrored)
    steps = schedule(
        problem, plan, torch.float16, torch.float32, Epilogue() if mirrored else BIAS, (True, True)
    )
    launch = steps.specialised()
    kernel = launch.compile(gpu_target("sm_90"))
    assert lay_out(launch, kernel)
    assert not lay_out(replace(launch, fixed=(*launch.fixed, Argument("i32", 0))), kernel)
    return mnemonics(kernel), kernel.metadata.shared


def compile_fused(scheme, short, both, swapped):
    problem = describe(Layout((256, 1024), (1024, 1)), Layout((1024, 256), (256, 1)))
    plan = replace(make_fused(SCHEMES[scheme], TARGETS["sm_90"], short, both), swapped=swapped)
    launch = schedule(problem, plan, torch.float16, torch.float32, BIAS, (True, True)).specialised()
    kernel = launch.compile(gpu_target("sm_90"))
    assert lay_out(launch, kernel)
    return mnemonics(kernel), kernel.metadata.shared


def compile_gather(name):
    problem = describe(Layout((16, 64, 64), (1, 1024, 16)), Layout((16, 64, 64), (4096, 64, 1)))
    plan = replace(plans_for(TARGETS[name])["presplit"], gathered=problem.interleaved)
    steps = schedule(problem, plan, torch.float16, torch.float32, Epilogue(), (True, True))
    return mnemonics(steps.gathers[0].compile(gpu_target(name)))


def instructions_and_shared_memory(name, plan_name):
    kernels = compile_plan(name, plan_name)
    return mnemonics(kernels[0]), max(kernel.metadata.shared for kernel in kernels)
