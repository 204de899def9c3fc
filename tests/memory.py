"""Hands back the GPU memory that a test has left with its process."""

import ctypes
import gc

import torch

KEPT = 2**28
"""Bytes that PyTorch's allocator may go on holding."""

STACK_LIMIT, DEFAULT_STACK = 0, 1024


def give_back():
    if torch.cuda.memory_reserved(0) > KEPT:
        gc.collect()
        torch.cuda.empty_cache()
    if not torch.version.hip:
        # A kernel that spills grows the stack of every thread that the GPU can hold, by gigabytes in all.
        cuda, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
        if cuda.cuCtxGetLimit(ctypes.byref(size), STACK_LIMIT) == 0 and size.value > 4 * DEFAULT_STACK:
            cuda.cuCtxSetLimit(STACK_LIMIT, ctypes.c_size_t(DEFAULT_STACK))
