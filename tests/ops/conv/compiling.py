"""What the compiling process is asked about the kernels of convolutions."""

import re

from dotwise.hardware import TARGETS, Gpu
from dotwise.hardware.toolchain import gpu_target
from dotwise.ops.conv.direct.launches import DirectJob
from dotwise.ops.conv.direct.plan import make_plan
from dotwise.ops.conv.launches import Job
from tests.ops.conv.support import Layer, plans_for
from tests.ops.gemm.compiling import compiled


def compile_kernel(target, kernel, kind, scheme="fp16x3", plan=0):
    """The last one whose name ends so, of the forward pass or of the weight's gradient."""
    layer = Layer((2, 64, 8, 8), 64)
    problem = layer.problems(layer.draw("meta"))[2 * (kind == "weight")]
    job = Job(problem, plans_for(problem, scheme, TARGETS[target])[plan])
    return compiled(
        target, [x for x in job.launches().steps if x.name.startswith(f"dotwise_conv_{kernel}")][-1]
    )


def compile_direct(target, groups, number):
    """Compile the main kernel of that pass of a layer with a stride."""
    layer = Layer((2, 8, 9, 9), 8, 3, 2, groups=groups)
    problem = layer.problems(layer.draw("meta"))[number]
    return compiled(
        target, DirectJob(problem, make_plan(problem, Gpu(TARGETS[target], 1))).launches().steps[0]
    )


def describe_stem_loads():
    """Return the layouts in which a stem's weight gradient loads its tiles, and their swizzles' phases."""
    layer = Layer((2, 3, 32, 32), 64, 7, 2, 3)
    problem = layer.problems(layer.draw("meta"))[2]
    launch = DirectJob(problem, make_plan(problem, Gpu(TARGETS["sm_90"], 1))).launches().steps[0]
    code = launch.compile(gpu_target("sm_90")).asm["ttgir"]
    return find_layouts(code, "async_copy_global_to_local"), [
        *map(int, re.findall(r"maxPhase = (\d+)", code))
    ]


def describe_portable_stores():
    """Return the layouts in which the portable kernel stores a result whose channels come first."""
    layer = Layer((2, 64, 8, 8), 64)
    problem = layer.problems(layer.draw("meta"))[0]
    steps = Job(problem, plans_for(problem, "fp16x3", TARGETS["sm_80"])[0]).launches().steps
    launch = next(x for x in steps if x.name.startswith("dotwise_conv_images"))
    return find_layouts(launch.compile(gpu_target("sm_80")).asm["ttgir"], "tt.store")


def find_layouts(code, operation):
    """Return each thread's values and each warp's lanes, along both axes, for every such operation."""
    pattern = r" = #ttg.blocked<\{sizePerThread = (\[.*?\]), threadsPerWarp = (\[.*?\])"
    names = re.findall(operation + r" .*!tt.ptr<f32>, (#\w+)>", code)
    return {re.search(name + pattern, code).groups() for name in names}
