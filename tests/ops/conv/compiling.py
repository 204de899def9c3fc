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


def list_swizzles():
    """Return how many phases each buffer of a stem's weight gradient has in shared memory on Hopper."""
    layer = Layer((2, 3, 32, 32), 64, 7, 2, 3)
    problem = layer.problems(layer.draw("meta"))[2]
    launch = DirectJob(problem, make_plan(problem, Gpu(TARGETS["sm_90"], 1))).launches().steps[0]
    return list(map(int, re.findall(r"maxPhase = (\d+)", launch.compile(gpu_target("sm_90")).asm["ttgir"])))
