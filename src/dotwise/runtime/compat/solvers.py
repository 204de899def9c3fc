"""PyTorch's errors for a failed factorisation, and its copy of cuSOLVER.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

from pathlib import Path

import torch
from torch import Tensor

from dotwise.runtime.compat.feature import Feature

_WORDING = Feature("a factorisation that fails raises an error with other words than PyTorch's")

TORCH_LINALG_LIBRARY = Path(torch.__file__).with_name("lib") / "libtorch_cuda_linalg.so"
"""The library that links PyTorch's own cuSOLVER. Only builds for CUDA on Linux have it."""


def _check_plainly(info: Tensor, name: str, is_matrix: bool) -> None:
    if info.any():
        raise torch.linalg.LinAlgError(f"{name}: the factorisation failed, with info {info.tolist()}")


@_WORDING.or_else(_check_plainly)
def check_errors(info: Tensor, name: str, is_matrix: bool) -> None:
    """Raise PyTorch's error for an `info` that is not zero."""
    torch.ops.aten._linalg_check_errors.default(info, name, is_matrix=is_matrix)
