"""What the compiling process is asked about attention's kernels."""

import torch

from dotwise.hardware import TARGETS, Gpu
from dotwise.numerics.schemes import SCHEMES
from dotwise.ops.attention.launches import Job
from dotwise.ops.attention.layout import describe_layout
from dotwise.ops.attention.operands import Operands
from dotwise.ops.attention.plan import make_plans
from tests.ops.gemm.compiling import compiled


def compile_kernel(target, kernel, scheme, size, mask):
    """The first whose name ends so. With a mask it has dropout, and with a bias that gets its gradient."""
    x = torch.empty(1, 2, 256, size, device="meta")
    operands = Operands(x, x, x, mask and x.new_empty(1, 1, 256, 256, dtype=mask), x, 0.1 * bool(mask))
    backward = kernel.endswith(("queries", "keys"))
    problem = operands.problem(backward and mask is torch.float32)
    plan = make_plans(problem, SCHEMES[scheme], Gpu(TARGETS[target], 100), backward)[0]
    layout = describe_layout(problem, [x, x, x, operands.mask if mask else x, x, *[x] * 3 * backward], True)
    steps = Job(problem, layout, plan).launches().steps
    name = f"dotwise_attention_{kernel}"
    return compiled(target, next(each for each in steps if each.kernel.__name__.startswith(name)))
