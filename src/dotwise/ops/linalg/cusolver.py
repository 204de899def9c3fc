"""Two routines of cuSOLVER that PyTorch does not reach: LU of a panel, and `eigh` of a whole batch.

PyTorch gives a matrix that is not square to MAGMA, which takes several times as long and waits for the host.
Only a global flag would change that. It also loops over the matrices of an `eigh` in float64.
`beside_capture` lets a thread wait for another stream while a CUDA graph is captured.
"""

import ctypes
import threading
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache

import torch
from torch import Tensor

from dotwise.runtime.compat import cuda, solvers

# These are values of cuSOLVER's and CUDA's enumerations: a status, and then three options.
_OUT_OF_MEMORY = 2
_WITH_VECTORS, _UPPER, _FLOAT64 = 1, 1, 1
_lock = threading.Lock()


@cache
def is_available(routine: str = "Sgetrf") -> bool:
    """Return whether PyTorch's copy of cuSOLVER can be loaded, and has that routine."""
    return solvers.TORCH_LINALG_LIBRARY.exists() and hasattr(_library(), f"cusolverDn{routine}")


def batches_eigh() -> bool:
    return is_available("XsyevBatched")


def find_eigenvectors(squares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvectors and `info` of contiguous float64 matrices, whose lower triangles it overwrites.

    The matrices are on the current device, and hold under 2^31 values.
    """
    library, (count, n, _), device = _library(), squares.shape, squares.get_device()
    values, info = squares.new_empty(count, n), squares.new_empty(count, dtype=torch.int32)
    matrices = (c_int64(n), _FLOAT64, c_void_p(squares.data_ptr()), c_int64(n))
    on_card, on_host = c_size_t(), c_size_t()
    with _lock:
        call: tuple = (
            _handle(device, cuda.raw_stream(device)),
            _parameters(),
            _WITH_VECTORS,
            _UPPER,
            *matrices,
        )
        call += (_FLOAT64, c_void_p(values.data_ptr()), _FLOAT64)
        _check(
            library.cusolverDnXsyevBatched_bufferSize(*call, byref(on_card), byref(on_host), c_int64(count))
        )
        work = squares.new_empty(on_card.value, dtype=torch.uint8)
        host = ctypes.create_string_buffer(on_host.value)
        buffers = (c_void_p(work.data_ptr()), on_card, host, on_host, c_void_p(info.data_ptr()))
        _check(library.cusolverDnXsyevBatched(*call, *buffers, c_int64(count)))
        # The host's buffer must outlast the work.
        return squares.mT, info.cpu()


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
    return ctypes.CDLL(str(solvers.TORCH_LINALG_LIBRARY))


@cache
def _parameters() -> c_void_p:
    _check(_library().cusolverDnCreateParams(byref(parameters := c_void_p())))
    return parameters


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
        raise error(f"cuSOLVER could not factorise a matrix for dotwise: it gave error {status}")
