"""Time a float32 head and a float32 router on bfloat16 activations, through each way to get one.

    python scripts/measure_heads.py

Every figure is a speed-up over `F.linear(x.float(), weight.float())` in plain PyTorch, by the wall clock.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import dotwise
from dotwise.numerics.judge import normwise
from dotwise.tools.bench import clock

DEVICE, ROUNDS = torch.device("cuda"), 3
LAYERS = {
    "head": (65536, 2048, torch.bfloat16, (1, 16, 256, 2048, 8192)),
    "router": (256, 4096, torch.float32, (1, 256, 4096, 32768)),
}
"""Each layer's outputs, width, weight's dtype and numbers of tokens."""
CHECKED_ROWS = 64


def upcast(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x.float(), weight.float())


def in_bfloat16(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight.bfloat16())


def measure(name: str, tokens: int) -> None:
    outputs, width, dtype, _ = LAYERS[name]
    layer = nn.Linear(width, outputs, bias=False, device=DEVICE, dtype=dtype)
    x, weight = torch.randn(tokens, width, device=DEVICE).bfloat16().requires_grad_(), layer.weight
    gradient = torch.randn(tokens, outputs, device=DEVICE)
    gradients = {torch.float32: gradient, torch.bfloat16: gradient.bfloat16()}

    def both_passes(forward: Callable[[], Tensor]) -> None:
        result = forward()
        torch.autograd.grad(result, (x, weight), gradients[result.dtype])

    ways = {
        "upcast": (nullcontext, partial(upcast, x, weight)),
        "unchanged": (dotwise.enabled, partial(upcast, x, weight)),
        "function": (nullcontext, partial(dotwise.linear, x, weight, out_dtype=torch.float32)),
        "assign": (partial(dotwise.assign, layer, {"": "highest"}), partial(layer, x)),
        "bfloat16": (nullcontext, partial(in_bfloat16, x, weight)),
    }
    for title, run in (("both passes", both_passes), ("forward", torch.no_grad()(lambda forward: forward()))):
        seconds = clock.time_in_turns(
            [(mode, partial(run, call)) for mode, call in ways.values()], DEVICE, ROUNDS
        )
        gains = (f"{way} {seconds[0] / each:.2f}" for way, each in zip(ways, seconds, strict=True))
        print(f"{name}, {tokens} tokens, {title}, upcast in {seconds[0] * 1e3:.3g} ms:", *[*gains][1:])
    with torch.no_grad():
        exact = functional.linear(x[:CHECKED_ROWS].double(), weight.double())
        for way, (mode, call) in ways.items():
            with mode():
                print(f"  {way} errs by {normwise([call()[:CHECKED_ROWS].double()], [exact]):.1e}", end="")
    print()


if __name__ == "__main__":
    for layer_name, (*_, counts) in LAYERS.items():
        for count in counts:
            measure(layer_name, count)
