"""What a call of any operator costs around its kernels, in seconds, as measured on an H100."""

from dotwise.hardware import Rates
from dotwise.numerics.schemes import TF32, Scheme

TWO_LAUNCHES = 27e-6
"""Host time of a routed call that makes two launches. No loop of such calls runs faster."""
LAUNCH = 6e-6
"""Host time of each launch after a call's second."""
DELAY = 9e-6
"""How much longer the GPU waits for the host before a routed call than before PyTorch's own."""
TORCH_START = 10e-6
"""What PyTorch's own kernel takes on the smallest problem."""
HANDING_BACK = 8e-6
"""Host time that the drop-in's hook adds to a call which it leaves to PyTorch."""

# For the prediction of a whole program, fitted to those of `dotwise bench --models`.

OPERATOR = 12e-6
"""Host time of an operator that launches a kernel, with the Python around it."""
VIEW = 4e-6
"""Host time of one that launches none."""
KERNEL_START = 2e-6
"""What the card takes for a kernel that moves no data."""
MEMORY_SHARE = 0.9
"""Of the memory's rate, what PyTorch's pointwise kernels, norms and reductions reach on average."""


def rate_of(scheme: Scheme, rates: Rates) -> float:
    """The FLOP/s that one multiprocessor's arithmetic allows a scheme."""
    if not scheme.pieces:
        return rates.fp32
    return (rates.tf32 if scheme.format == TF32 else rates.fp16) / scheme.products
