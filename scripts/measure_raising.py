"""Time kernels at "highest" beside what they run as without dotwise, for docs/kernels.md.

    python scripts/measure_raising.py [flex] [example] [fla]

The last needs the package fla-core.
"""

import runpy
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import dotwise
from dotwise.tools.bench.clock import Way, time_in_turns

DEVICE, ROUNDS = torch.device("cuda"), 3
normal = partial(torch.randn, device=DEVICE)


def compare(title: str, ways: list[Way], error: Callable[[Tensor], Tensor]) -> None:
    errors = []
    for context, run in ways:
        with context():
            errors.append(f"{error(run()):.1e}")
    before, after = time_in_turns(ways, DEVICE, ROUNDS)
    times = f"{before * 1e3:.2f} and {after * 1e3:.2f} ms, a speed-up of {before / after:.2f}"
    print(f"{title}: {times}; errors {' and '.join(errors)}", flush=True)


def distance(exact: Tensor, found: Tensor) -> Tensor:
    return (found.to(exact) - exact).norm() / exact.norm()


def training(function: Callable[..., Tensor], inputs: list[Tensor], gradient: Tensor) -> Callable[[], Tensor]:
    def step() -> Tensor:
        torch.autograd.grad(out := function(*inputs), inputs, gradient)
        return out.detach()

    inputs = [x.detach().requires_grad_() for x in inputs]
    return step


def flex(head: int = 64, length: int = 4096) -> None:
    def is_near(_b: object, _h: object, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key < 1024)

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return 30 * torch.tanh(score / 30)

    *inputs, gradient = normal(4, 2, 16, length, head)
    (q, k, v), at = (x[0, 0].double() for x in inputs), torch.arange(length, device=DEVICE)
    exact = (
        capped(q @ k.T / head**0.5).masked_fill(~is_near(0, 0, at[:, None], at), -torch.inf).softmax(1) @ v
    )
    mask = create_block_mask(is_near, None, None, length, length)
    attend = partial(torch.compile(flex_attention, dynamic=False), score_mod=capped, block_mask=mask)
    step = training(attend, inputs, gradient)
    ways: list[Way] = [(nullcontext, step), (dotwise.enabled, step)]
    compare(f"FlexAttention, heads of {head}", ways, lambda x: distance(exact, x[0, 0]))


def example(length: int = 1024) -> None:
    names = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "attention.py"))
    for channels in (8, 32, 64):
        (q, k, v), bias = normal(3, 16, 8, length, channels), normal(8, length, length)
        exact = names["reference"](q[:1, :1], k[:1, :1], v[:1, :1], bias[:1])
        ways: list[Way] = [
            (nullcontext, partial(names["attention"], q, k, v, bias, each)) for each in ("ieee", "highest")
        ]
        compare(f"the example, {channels} channels", ways, lambda x, exact=exact: distance(exact, x[:1, :1]))


def fla(shape: tuple[int, ...] = (4, 4096, 16, 64), checked: int = 512) -> None:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k = functional.normalize(normal(2, *shape), dim=-1)
    inputs = [q, k, normal(shape), -normal(shape[:3]).abs() / 50, normal(shape[:3]).sigmoid()]
    state, rows = torch.zeros(shape[3], shape[3], dtype=torch.float64), []
    for q, k, v, gate, beta in zip(*(x[0, :checked, 0].double().cpu() for x in inputs), strict=True):
        state = state * gate.exp()
        state = state + torch.outer(k, beta * (v - k @ state))
        rows.append(q @ state / shape[3] ** 0.5)
    step = training(lambda *x: chunk_gated_delta_rule(*x)[0], inputs, normal(shape))
    ways: list[Way] = [(nullcontext, step), (partial(dotwise.enabled, "highest"), step)]
    compare("fla's gated delta rule", ways, lambda x: distance(torch.stack(rows), x[0, :checked, 0]))


if __name__ == "__main__":
    parts: dict[str, Callable[[], None]] = {"flex": flex, "example": example, "fla": fla}
    for part in sys.argv[1:] or parts:
        parts[part]()
