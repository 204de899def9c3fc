"""Import Triton along with PyTorch in a program that `dotwise inspect` watches.

The program may ask for its GPU before it imports a kernel.
"""

from importlib import import_module


def start(_: dict[str, str]) -> None:
    """Import Triton, which starts the recording of dots, and with it the stand-in for the target's GPU."""
    import_module("triton")
