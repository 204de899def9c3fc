"""What a call of any operator costs around its kernels, in seconds, as measured on an H100."""

TWO_LAUNCHES = 27e-6
"""Host time of a routed call that makes two launches. No loop of such calls runs faster."""
LAUNCH = 6e-6
"""Host time of each launch after a call's second."""
DELAY = 9e-6
"""How much longer the GPU waits for the host before a routed call than before PyTorch's own."""
DROP_IN = 20e-6
"""What the drop-in's hook adds to a routed call's host time, and to that wait."""
TORCH_START = 10e-6
"""What PyTorch's own kernel takes on the smallest problem."""
