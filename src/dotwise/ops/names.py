"""The one list of operators, and what a report looks for. Nothing here imports torch.

A watcher is shown each call that the drop-in sees.
"""

from collections.abc import Iterable

FOLDERS = {
    "matmul": "gemm",
    "attention": "attention",
    "convolution": "conv",
    "linalg": "linalg",
    "recurrent": "recurrent",
}
"""Each operator's name for users, and its folder. The folder's `operator.py` has its record, `OPERATOR`."""
NAMES = (*FOLDERS, "kernels")
"""The names for `ops=`. The last is for the dots in other libraries' Triton kernels."""

OTHER_OPERATORS = "others"
"""The name of the record that lists further operators for a watcher."""

CUBLAS, CUDNN_CONVOLUTION, CUDNN_RECURRENT = "cuBLAS", "cuDNN's convolution", "cuDNN's recurrent layer"
FLEX_ATTENTION, BARE_DOT, TL_DOT, DOTWISE = "FlexAttention", "tl.dot", "tl_dot", "a coarse scheme"
"""What a report may find to be coarser than float32."""

TF32_BY_DEFAULT = "PyTorch allows it TF32 by default"
"""These words end the reason of a route that has TF32's error though the program has not asked for it."""


def check_names(ops: Iterable[str] | None) -> tuple[str, ...] | None:
    """Check the names, and return them in one order. None stands for all, and a single name for itself."""
    if ops is None:
        return None
    if not isinstance(ops, Iterable):
        raise TypeError(f'ops must be a list of names, such as ["matmul"], not {ops!r}')
    given = [ops] if isinstance(ops, str) else list(ops)
    for name in given:
        if name not in NAMES:
            error = ValueError if isinstance(name, str) else TypeError
            raise error(f"unknown operator {name!r} in ops; use {', '.join(NAMES)}")
    return tuple(name for name in NAMES if name in given)
