"""A second process for compiling with no GPU: Triton cannot compile once it is imported to interpret."""

import os
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def start():
    return ProcessPoolExecutor(1, get_context("spawn"), _leave_the_interpreter)


def _leave_the_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


def gpu_target(name):
    from triton.backends.compiler import GPUTarget

    if name.startswith("sm_"):
        return GPUTarget("cuda", int(name.removeprefix("sm_")), 32)
    return GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)


def assembly(kernel):
    return kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]


def mnemonics(kernel):
    """With the size of a warpgroup's instruction as the hardware table writes it."""
    names = re.findall(r"^\s*(?:@\S+ )?([a-z][\w.:]+)", assembly(kernel), re.MULTILINE)
    return {re.sub(r"m64n\d+", "m64nN", name) for name in names}
