"""The user's own operands, from a `.safetensors` or `.npz` file."""

from functools import partial
from pathlib import Path

import numpy
import safetensors.torch
import torch
from torch import Tensor

from dotwise.ops.base import Case
from dotwise.ops.gemm.arguments import as_matrices, result_shape
from dotwise.ops.gemm.cases import Pair

_NAMING = "name each pair a and b, or NAME.a and NAME.b"


def read_cases(path: Path) -> list[Case]:
    """Return one case for each pair of tensors. The whole file is checked before any is run."""
    try:
        tensors = _read(path)
        if set(tensors) == {"arr_0", "arr_1"}:
            tensors = {"a": tensors["arr_0"], "b": tensors["arr_1"]}
        return [_case(prefix, tensors, path.stem) for prefix in _prefixes(tensors)]
    except Exception as error:
        # The readers raise a dozen types between them, and each means the same to the user.
        raise ValueError(f"cannot use inputs file {str(path)!r}: {error}") from error


def _read(path: Path) -> dict[str, Tensor]:
    """Return a file's tensors by name, in the format that its suffix names."""
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load(path.read_bytes())
    if path.suffix.lower() != ".npz":
        raise ValueError("it must be a .safetensors or .npz file")
    with path.open("rb") as file, numpy.lib.npyio.NpzFile(file) as arrays:
        return {name: _from_numpy(name, array) for name, array in arrays.items()}


def _from_numpy(name: str, array: numpy.ndarray) -> Tensor:
    if array.dtype.kind != "f":
        raise ValueError(f"{name!r} is {array.dtype}, not floating point")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _prefixes(tensors: dict[str, Tensor]) -> list[str]:
    """Return each pair's name with its dot, as "NAME." or "", or raise if a tensor has no partner."""
    if not tensors:
        raise ValueError(f"it holds no tensors; {_NAMING}")
    for name in tensors:
        if name.rpartition(".")[2] not in ("a", "b") or not {name[:-1] + "a", name[:-1] + "b"} <= set(
            tensors
        ):
            raise ValueError(f"{name!r} is not one of a pair; {_NAMING}")
    return sorted({name[:-1] for name in tensors})


def _case(prefix: str, tensors: dict[str, Tensor], default_name: str) -> Case:
    """Check the pair with that prefix, and return it as a case."""
    a, b = tensors[prefix + "a"], tensors[prefix + "b"]
    for name, x in ((prefix + "a", a), (prefix + "b", b)):
        if not x.is_floating_point():
            raise ValueError(f"{name!r} is {x.dtype}, not floating point")
        if not x.numel():
            raise ValueError(f"{name!r} is empty: its shape is {tuple(x.shape)}")
        _check_range(name, x)
    try:
        result_shape(a.shape, b.shape)
    except ValueError as error:
        raise ValueError(f"{prefix + 'a'!r} and {prefix + 'b'!r}: {error}") from error
    converted = "" if a.dtype == b.dtype == torch.float32 else " (as float32)"
    return Case((prefix[:-1] or default_name) + converted, partial(_move, *as_matrices(a, b)))


def _check_range(name: str, x: Tensor) -> None:
    """Refuse an operand if converting it to float32 would make Inf of a number, or leave nothing but
    zeros."""
    largest = x.double().nan_to_num(0, 0, 0).abs().max()
    if largest.float().isinf():
        raise ValueError(
            f"{name!r} holds values up to {largest:.3g}, which overflow float32; scale them down"
        )
    if largest and not largest.float():
        raise ValueError(
            f"{name!r} holds no value over {largest:.3g}, so all underflow in float32; scale them up"
        )


def _move(a: Tensor, b: Tensor, device: torch.device) -> Pair:
    return a.to(device, torch.float32), b.to(device, torch.float32)
