"""Time tiny calls in a loop: plainly, through a hook that only hands them back, and under the drop-in.

python scripts/hook_cost.py
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import dotwise
from dotwise.override.slots import Slot
from dotwise.tools.bench import clock

ROUNDS = 9


@contextmanager
def empty_hook(name: str, key: str) -> Iterator[None]:
    slot = Slot(f"aten::{name}", key, lambda original: lambda *x, **options: original(*x, **options))
    slot.install()
    try:
        yield
    finally:
        slot.remove()


def calls(device: torch.device) -> dict[str, Callable[[], Any]]:
    """By the name of the operator that is hooked."""
    x, image = torch.randn(8, 8, device=device), torch.randn(1, 8, 8, 8, device=device)
    weight, options = torch.randn(8, 8, 3, 3, device=device), ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    backward = torch.ops.aten.convolution_backward.default
    return {
        "addmm": partial(torch.addmm, x[0], x, x),
        "_convolution": partial(functional.conv2d, image, weight, padding=1),
        "convolution_backward": partial(backward, image, image, weight, None, *options, (True, False, False)),
        "_scaled_dot_product_efficient_attention": partial(
            functional.scaled_dot_product_attention, *[image] * 3
        ),
    }


def main() -> None:
    device, clock.BURST = torch.device("cuda"), 0.02
    print("microseconds: PyTorch, with an empty hook, under enable()")
    for name, call in calls(device).items():
        modes = nullcontext, partial(empty_hook, name, device.type.upper()), dotwise.enabled
        seconds = clock.alternate([(mode, call) for mode in modes], device, ROUNDS)
        print(name, *(f"{1e6 * each:.1f}" for each in seconds))


if __name__ == "__main__":
    main()
