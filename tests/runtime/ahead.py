"""A program that compiles one small kernel, while the helper process is given another."""

import os
import sys
import warnings
from contextlib import contextmanager
from dataclasses import replace

from dotwise.hardware import devices, toolchain
from dotwise.ops.gemm.launches import Job
from dotwise.ops.gemm.plan import FMA_PLAN
from dotwise.ops.gemm.problem import describe
from dotwise.runtime import compiling, compiling_ahead
from dotwise.runtime.shapes import Strided

if __name__ == "__main__":
    problem = describe(Strided((64, 1024), (1024, 1)), Strided((1024, 64), (64, 1)))
    first, later = Job(problem, replace(FMA_PLAN, slices=2), (64, 64)).launches().steps
    devices.describe_gpu = lambda _: devices.usual_card("sm_90")
    compiling_ahead.count_cores = lambda: 2
    if sys.argv[1:] == ["broken"]:
        compiling_ahead.HELPER = os.devnull + ".missing"

    @contextmanager
    def front_end():
        print("compiled here")
        yield

    warnings.simplefilter("always")
    compiling.compile_all([first], 0, lambda: [later])
    compiling_ahead.job_of("sm_90", later).result(timeout=120)
    later.compile(toolchain.gpu_target("sm_90"), front_end)
    print(compiling.compile_all([later], 0)[0].name)
