"""What the compiling process is asked about the kernels of recurrent layers."""

from dotwise.hardware import TARGETS, Gpu, toolchain
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.recurrent.launches import Job
from dotwise.ops.recurrent.plan import make_plans
from dotwise.ops.recurrent.problem import Problem
from tests.ops.gemm.compiling import compiled


def compile_steps(target, cell, projection, backward, is_resident):
    problem = Problem(cell, 9, 40, 360, 0, 32 if is_resident else 256, projection, 1, 2)
    plans = list(make_plans(problem, backward, FP16X3, Gpu(TARGETS[target], 1), not is_resident))
    return compiled(target, Job(problem, plans[-is_resident], (1, 1, 1)).launches().steps[-1])


def count_shuffles(cell, units, backward):
    problem = Problem(cell, 9, 40, 360, 0, units, 0, 1, 1)
    *_, plan = make_plans(problem, backward, FP16X3, Gpu(TARGETS["sm_90"], 1), False)
    launch = Job(problem, plan, (1, 1, 1)).launches().steps[-1]
    return launch.compile(toolchain.gpu_target("sm_90")).asm["ptx"].count("shfl.sync")
