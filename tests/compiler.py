"""A second process for compiling with no GPU: Triton cannot compile once it is imported to interpret."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def start():
    return ProcessPoolExecutor(1, get_context("spawn"), _leave_the_interpreter)


def _leave_the_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)
