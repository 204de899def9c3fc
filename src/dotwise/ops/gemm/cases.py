"""The products that the benchmark runs: shapes, kinds of data, and the suites made of them."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dotwise.ops.base import Case

Pair = tuple[Tensor, Tensor]


def _hostile(a: Tensor, b: Tensor) -> Pair:
    """Return (A D) and (B / D), whose product is unchanged but must all be recomputed by the guard."""
    scale = torch.exp2(torch.randint(-40, 40, a.shape[-1:], device=a.device).float())
    return a * scale, b / scale[:, None]


def _zero_rows(a: Tensor, b: Tensor) -> Pair:
    return a * (torch.arange(a.shape[-2], device=a.device) % 2)[:, None], b


def _one_hot(a: Tensor, b: Tensor) -> Pair:
    return torch.zeros_like(a).scatter_(-1, a.argmax(-1, keepdim=True), 1), b


DATA: dict[str, Callable[[Tensor, Tensor], Pair]] = {
    "normal": lambda a, b: (a, b),
    "positive": lambda a, b: (a.abs(), b.abs()),
    "softmax": lambda a, b: ((20 * a).softmax(-1), b),
    "zero-rows": _zero_rows,
    "one-hot": _one_hot,
    "heavy-tails": lambda a, b: (a * (4 * torch.randn_like(a)).exp(), b * (4 * torch.randn_like(b)).exp()),
    "hostile": _hostile,
    "softmax-sparse": lambda a, b: ((20 * a).softmax(-1), b * (torch.rand_like(b) < 0.01)),
}
"""Functions that make each kind of data from two operands of normal values, and keep their strides."""


def synthetic(shape: str, data: str = "normal") -> list[Case]:
    """Return the cases `a @ b` and `a @ b.T`, of the shape "MxNxK" or "BATCHxMxNxK"."""
    if not re.fullmatch(r"[1-9][0-9]{0,11}(x[1-9][0-9]{0,11}){2,3}", shape, re.IGNORECASE):
        raise ValueError(
            f"bad shape {shape!r}; write positive sizes as MxNxK or BATCHxMxNxK, such as 4096x4096x4096"
        )
    sizes = tuple(map(int, shape.lower().split("x")))
    name = shape if data == "normal" else f"{shape} {data}"
    if data == "symmetric":
        return [Case(f"{shape} {form}", partial(_gram, sizes, form)) for form in ("a@a.T", "a.T@a")]
    forms = {"a@b": False, "a@b.T": True}
    return [Case(f"{name} {form}", partial(_generate, sizes, data, flip)) for form, flip in forms.items()]


def _generate(sizes: tuple[int, ...], data: str, transposed: bool, device: torch.device) -> Pair:
    """Draw the operands of one case, with B `transposed` in memory if asked."""
    *batch, m, n, k = sizes
    torch.manual_seed(0)
    draw = partial(
        torch.randn, *batch, device=device, dtype=torch.cfloat if data == "complex" else torch.float
    )
    a, b = draw(m, k), draw(n, k).mT if transposed else draw(k, n)
    return DATA.get(data, DATA["normal"])(a, b)


def _gram(sizes: tuple[int, ...], form: str, device: torch.device) -> Pair:
    """Draw a matrix, and return it with its own transpose in the order that `form` names."""
    a, b = _generate(sizes, "normal", transposed=False, device=device)
    return (a, a.mT) if form == "a@a.T" else (b.mT, b)


WORKLOAD = (
    "8192x3072x768",
    "8192x768x3072",
    "8192x50257x768",
    "768x3072x8192",
    "147456x512x128",
    "128x128x147456",
    "128x32768x4096",
    "4095x4097x4093",
    "128x384x384x384",
)
"""Layers of a language model and their weight gradients, pair features of a protein model, an odd size."""

_SHAPES = {
    "square": [(f"{n}x{n}x{n}", "normal") for n in (2048, 4096, 8192)],
    "workload": [(shape, "normal") for shape in WORKLOAD],
    "data": [("4096x4096x4096", data) for data in DATA if data != "normal"],
    "symmetric": [(f"{n}x{n}x{n}", "symmetric") for n in (4096, 8192)],
    "long": [(shape, "normal") for shape in ("768x768x32768", "192x16384x4096")],
    "complex": [(f"{n}x{n}x{n}", "complex") for n in (2048, 4096)],
    "small": [(f"{n}x{n}x{n}", "normal") for n in (1, 64, 256, 512, 768, 1024, 1280, 1536)]
    + [(shape, "normal") for shape in ("1x4096x4096", "32x4096x4096", "4096x4096x32", "512x64x64x64")],
}


def _suite(name: str) -> list[Case]:
    return [case for shape, data in _SHAPES[name] for case in synthetic(shape, data)]


SUITES = {name: partial(_suite, name) for name in _SHAPES}
