"""cuSOLVER's LU factorisation of a panel, in place.

PyTorch gives a matrix that is not square to MAGMA, which takes several times as long and waits for the host.
Only a global flag would change that.
"""

import ctypes
import threading
from ctypes import byref, c_int, c_void_p
from functools import cache

import torch
from torch import Tensor

from dotwise.runtime.compat import cuda, solvers

_OUT_OF_MEMORY = 2
_lock = threading.Lock()


@cache
def is_available() -> bool:
    return solvers.LIBRARY.exists() and hasattr(_library(), "cusolverDnSgetrf")


def factorise_lu(panel: Tensor, pivots: Tensor, info: Tensor) -> None:
    """Factorise one column-major matrix on the current device, in the current stream."""
    library, device, size = _library(), panel.get_device(), c_int()
    matrix = (*panel.shape, c_void_p(panel.data_ptr()), panel.stride(1))
    with _lock:
        handle = _handle(device, cuda.raw_stream(device))
        _check(library.cusolverDnSgetrf_bufferSize(handle, *matrix, byref(size)))
        work = panel.new_empty(size.value)
        _check(
            library.cusolverDnSgetrf(handle, *matrix, *(c_void_p(x.data_ptr()) for x in (work, pivots, info)))
        )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(solvers.LIBRARY))


@cache
def _handle(device: int, stream: int) -> c_void_p:
    """Create a stream's cuSOLVER handle, whose workspace two streams must not share.

    PyTorch's own handles belong to a thread, whichever stream it uses.
    """
    # That module imports Triton.
    from dotwise.runtime import driver

    handle = c_void_p()
    # Creating it allocates memory, which the capture of a graph would forbid.
    with driver.beside_capture():
        _check(_library().cusolverDnCreate(byref(handle)))
        _check(_library().cusolverDnSetStream(handle, c_void_p(stream)))
    return handle


def _check(status: int) -> None:
    if status:
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"cuSOLVER could not factorise a panel for dotwise: it gave error {status}")
