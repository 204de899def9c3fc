"""What a call of any operator costs around its kernels, in seconds, as measured on an H100.

`Rates` hold one SM's FLOP/s in each format. A scheme cuts float32 values into `pieces` of a narrower format,
and multiplies `products` pairs of them.
"""

from dotwise.hardware import Rates
from dotwise.numerics.schemes import TF32, Scheme

TWO_LAUNCHES = 27e-6
"""The host's time for a routed call of two launches that is not replayed as a graph."""
LAUNCH_SECONDS = 6e-6
"""The host's time for each launch after a call's second."""
DELAY_SECONDS = 9e-6
"""How much longer the GPU waits for the host before a routed call than before PyTorch's own."""
TORCH_START = 10e-6
"""What PyTorch's own kernel takes on the smallest problem."""
HANDING_BACK = 8e-6
"""The host's time that a hook adds to a call which it leaves to PyTorch."""

# For the prediction of a whole program, fitted to those of `dotwise bench --models`.

OPERATOR_SECONDS = 12e-6
"""The host's time for an operator that launches a kernel, with the Python around it."""
SLOW_HOST = 2
"""How many times as long the slowest host that was measured takes for all of its work."""
VIEW_SECONDS = 4e-6
"""The host's time for an operator that launches no kernel."""
KERNEL_START = 2e-6
"""What the card takes for a kernel that moves no data."""
MEMORY_SHARE = 0.9
"""The share of the memory's rate that PyTorch's pointwise kernels, norms and reductions reach on average."""


def rate_of(scheme: Scheme, rates: Rates) -> float:
    """Return the FLOP/s that one SM's arithmetic allows a scheme."""
    if not scheme.pieces:
        return rates.fp32
    return (rates.tf32 if scheme.format == TF32 else rates.fp16) / scheme.products
