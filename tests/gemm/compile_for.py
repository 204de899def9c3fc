"""Compiles kernels for a target, with no GPU, and prints what the assembly holds as JSON.

It is a program because Triton cannot compile in a process that has imported it for its interpreter.
"""

import json
import re
import sys

import torch
from triton.backends.compiler import GPUTarget

from dotwise.gemm.pipeline import piece_type
from dotwise.gemm.plan import fixed_plan
from dotwise.gemm.problem import Layout, describe
from dotwise.gemm.schedule import schedule
from dotwise.hardware import TARGETS
from dotwise.schemes import SCHEMES
from tests.support import plans_for


def main(name, *plan_names):
    target = TARGETS[name]
    compiler = GPUTarget("cuda", int(name[3:]), 32) if name.startswith("sm_") else GPUTarget("hip", name, 64)
    problem = describe(Layout((256, 1024), (1024, 1)), Layout((1024, 256), (256, 1)))
    found = {}
    for plan_name in plan_names:
        plan = plans_for(target).get(plan_name) or fixed_plan(SCHEMES[plan_name], target)
        steps = schedule(problem, plan, piece_type(plan.scheme.format), torch.float32, True, (True, True))
        launches = [launch for launch in (steps.product, steps.split, steps.reduce) if launch]
        kernels = [launch.compile(compiler) for launch in launches]
        assembly = kernels[0].asm["ptx" if compiler.backend == "cuda" else "amdgcn"]
        found[plan_name] = {
            "instructions": sorted(set(re.findall(r"^\s*(?:@\S+ )?([a-z][\w.:]+)", assembly, re.MULTILINE))),
            "shared": max(kernel.metadata.shared for kernel in kernels),
        }
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
