"""The program that `compiling_ahead` starts: compile pickled sources from standard input into Triton's cache.

Its arguments are an architecture and a number of workers. It loads Triton once, and forks for each kernel,
which is safe since it has no threads and never touches a GPU. Python puts a script's folder on the path, so
this one has a folder to itself, where it hides no module.
"""

import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context

from triton.runtime.cache import triton_key

from dotwise.hardware.toolchain import gpu_target

NICENESS = 10


def compile_one(number: int) -> None:
    sources[number].compile(gpu_target(sys.argv[1]))


if __name__ == "__main__":
    os.nice(NICENESS)
    # This reads all of Triton, which each worker would otherwise do for itself.
    triton_key()
    sources = pickle.load(sys.stdin.buffer)
    with ProcessPoolExecutor(min(int(sys.argv[2]), len(sources) or 1), get_context("fork")) as pool:
        jobs = {pool.submit(compile_one, number): number for number in range(len(sources))}
        # If a kernel fails here, the call that needs it compiles it again, and gets the error.
        for job in as_completed(jobs):
            print("compiled", jobs[job], flush=True)
