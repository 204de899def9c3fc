"""What the compiling process is asked about the kernels of recurrent layers."""

from dotwise.hardware import TARGETS, Gpu
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.recurrent.launches import Job
from dotwise.ops.recurrent.plan import make_plans
from dotwise.ops.recurrent.problem import Problem
from tests.ops.gemm.compiling import compiled


def compile_steps(target, cell, projection, backward, is_resident):
    problem = Problem(cell, 9, 40, 360, 0, 32 if is_resident else 256, projection, 1, 2)
    plans = list(make_plans(problem, backward, FP16X3, Gpu(TARGETS[target], 1), not is_resident))
    return compiled(target, Job(problem, plans[-is_resident], (1, 1, 1)).launches().steps[-1])
