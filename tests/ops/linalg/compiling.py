"""What the compiling process is asked about the kernels of factorisations and solves."""

import torch

from dotwise.hardware import TARGETS
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.linalg.launches import Copy, Inner, Reflection, Substitution, Swap
from dotwise.ops.linalg.lu import LU
from dotwise.ops.linalg.pipeline import describe
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.update import make_update
from tests.ops.gemm.compiling import compiled

JOBS = ["copy", "gather", "mirror", "lower", "upper", "swap", "reflect", "inner", "update", "symmetric"]


def plan_for(target):
    return LU.plan(Problem(LU, 1, 256, 256), FP16X3, target)


def jobs(plan, size=256):
    x = torch.empty(1, size, size, device="meta")
    rows, columns, pivots = describe(x), describe(x.mT), describe(x[0, :1, :256])
    panel = describe(x.mT[..., :16])
    return {
        "copy": Copy(rows, columns),
        "gather": Copy(columns, columns, gathered=True),
        "mirror": Copy(rows, columns, True),
        "lower": Substitution(columns, rows, False, False),
        "upper": Substitution(rows, columns, True, True),
        "swap": Swap(pivots, columns, 0, True),
        "reflect": Reflection(panel, panel, (size, 16)),
        "inner": Inner(rows, columns, False, 4),
        "update": make_update(plan.products[0], rows, rows, columns, None),
        "symmetric": make_update(plan.products[1], rows, columns, columns, 3),
    }


def compile_kernel(target, job, kernel):
    steps = jobs(plan_for(TARGETS[target]))[job].launches().steps
    return compiled(target, next(x for x in steps if x.name.startswith(f"dotwise_{kernel}")))
