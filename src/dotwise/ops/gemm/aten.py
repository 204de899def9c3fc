"""The drop-in's handling of PyTorch's operators for products, such as `mm` and `addmm`.

This runs below autograd, autocast, torch.func and tensor subclasses, so the tensors are plain memory.
Whatever is doubtful goes back to PyTorch, which then raises its own errors. A `Counted` describes for the
report a call that dotwise never takes.

A `Taken` holds an operator's parser, and its quick test for calls that are too small for our kernels. A
repeated call is known by its tensors' traits, which are their shape, dtype, device, layout, strides and
alignment. Its shortcut only launches. `run_out_of_place` runs a call without changing its arguments, and
`trace` writes it into a graph.

`repeater` returns a function that only launches, for a repeated call.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dotwise.ops.base import Counted, Taken
from dotwise.ops.gemm import custom_op, pipeline
from dotwise.ops.gemm.arguments import is_normal
from dotwise.ops.gemm.call import Product
from dotwise.ops.gemm.complex import add_bias
from dotwise.ops.gemm.lookup import ROUTED_DTYPES, find_hooked_route, tensor_traits
from dotwise.ops.gemm.problem import Addition
from dotwise.ops.gemm.route import Route
from dotwise.ops.gemm.rules import MIN_FLOPS, MIN_K, is_long_batch
from dotwise.runtime.compat import storage
from dotwise.runtime.settings import flag_reader
from dotwise.runtime.shapes import broadcast_batch

RANKS = {"mm": 2, "addmm": 2, "bmm": 3, "baddbmm": 3, "addbmm": 3}
"""The number of dimensions of each operator's factors."""

LEAST_SIZES = MIN_FLOPS // 2 * MIN_K
"""A level routes no factors whose sizes multiply to less, since that is at least K / 2 times their FLOPs.
A batch with a long K has larger factors too."""


@dataclass(slots=True)
class AtenProduct(Product):
    """A call that computes alpha * a @ b + beta * bias, into `out` if there is one."""

    operator: str
    bias: Tensor | None = None
    alpha: Any = 1
    beta: Any = 1
    out: Tensor | None = None
    in_place: bool = False
    out_dtype: torch.dtype | None = None
    gelu: bool | None = None
    """True if GELU follows, False if ReLU follows, and None for neither."""

    @property
    def makes_inner_calls(self) -> bool:  # type: ignore[override]
        """Whether this is `addbmm`, which PyTorch runs as a loop of `addmm_`."""
        return self.operator == "addbmm"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.a.shape[self.operator == "addbmm" : -1], self.b.shape[-1])

    def extents(self) -> tuple[int, ...]:
        """Return the batch's size, M, N and K."""
        return (*self.a.shape[:-1], *self.b.shape[-1:], *self.a.shape[-1:])

    def why_declined(self) -> str | None:
        a, b, bias, rank = self.a, self.b, self.bias, RANKS[self.operator]
        dtype, device = a.dtype, a.device
        for x in (a, b, bias, self.out):
            if x is None:
                continue
            if x.dtype is not dtype or dtype not in ROUTED_DTYPES:
                return f"only float32 and complex64 are routed, and this is {x.dtype}"
            if x.device != device or storage.has_names(x):
                return "the tensors have names, or are on different devices"
        wanted = self.out_dtype or dtype
        if (self.out_dtype or self.gelu is not None) and not dtype is wanted is torch.float32:
            return "only float32 is routed with an out_dtype or an activation"
        first, second = a.shape, b.shape
        if len(first) != rank or len(second) != rank or (*first[:-2], first[-1]) != second[:-1]:
            return "the shapes do not fit"
        if bias is not None and (self.in_place or bias.shape != second[-1:]):
            fitted = bias.shape if self.in_place else broadcast_batch(bias.shape, self.shape)
            if fitted != self.shape:
                return "the shapes do not fit"
        if not (_is_ordinary(self.alpha) and (self.beta == 0 or _is_ordinary(self.beta))):
            return "alpha is zero, or a factor is not a normal float32 number"
        return None

    def factors(self) -> tuple[Tensor, Tensor]:
        """Return the two factors. The sum of `addbmm` is one product, with the batch along K."""
        if self.operator != "addbmm":
            return self.a, self.b
        return self.a.transpose(0, 1).flatten(1).contiguous(), self.b.flatten(0, 1).contiguous()

    def addition(self) -> Addition:
        """Return the bias, alpha and beta. With a beta of 0, PyTorch ignores the bias and any NaN in it."""
        if self.bias is None or self.beta == 0:
            return Addition(bias=None, alpha=float(self.alpha))
        return Addition(self.bias, float(self.alpha), float(self.beta))

    def route(self, precision: str | None) -> Route:
        a, b = self.a, self.b
        if self.operator != "addbmm":
            return find_hooked_route(tensor_traits(a), tensor_traits(b), precision)
        (count, m, k), n, kind = a.shape, b.shape[-1], (a.dtype, a.device, torch.strided)
        first, second = ((m, count * k), *kind, (count * k, 1), 0), ((count * k, n), *kind, (n, 1), 0)
        return find_hooked_route(first, second, precision)

    def run(self, route: Route) -> Tensor:
        out = self.out if self.out is not None and self.out.shape == route.shape else None
        a, b = self.factors()
        if self.operator == "addbmm":
            # Its route is for aligned copies, and a factor that was contiguous already has not been copied.
            a, b = (x.clone() if x.data_ptr() % 16 else x for x in (a, b))
        return pipeline.run(route, a, b, self.addition(), torch.float32, out)

    def shortcut(self, route: Route) -> Callable[..., Any] | None:
        if self.operator == "addbmm" or self.gelu is not None or self.in_place or self.a.is_complex():
            return None
        if self.out is not None and self.out.shape != route.shape:
            return None
        repeat = pipeline.repeater(route, self.a, self.b, self.addition(), self.out)
        return partial(repeat, None) if repeat and self.bias is None else repeat

    def run_out_of_place(self, route: Route) -> Tensor:
        return replace(self, out=None).run(route)

    def finish(self, result: Tensor) -> Tensor:
        if self.gelu:
            # As PyTorch's own kernel does on each device.
            result = functional.gelu(result, approximate="tanh" if result.is_cuda else "none")
        elif self.gelu is not None:
            result = result.relu_()
        if self.out is None or result is self.out:
            return result
        # `cat` makes a copy that resizes as PyTorch's own kernels do, with their warning.
        return self.out.copy_(result) if self.out.shape == result.shape else torch.cat([result], out=self.out)

    def trace(self, precision: str | None) -> Tensor:
        (bias, alpha, beta), result = self.addition(), custom_op.operator(*self.factors(), precision)
        result = result if alpha == 1 else result * alpha
        return self.finish(result if bias is None else add_bias(result, bias if beta == 1 else beta * bias))

    def run_pytorch(self) -> Tensor:
        if self.bias is None:
            return getattr(torch, self.operator)(self.a, self.b)
        return getattr(torch, self.operator)(self.bias, self.a, self.b, alpha=self.alpha, beta=self.beta)


def _is_ordinary(factor: Any) -> bool:
    """Return whether alpha or beta is a Python number that float32 holds as a normal one."""
    return type(factor) in (int, float) and (factor == 1 or is_normal(factor))


def _parse_plain(
    operator: str, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, out: Tensor | None = None
) -> AtenProduct:
    """Parse the arguments of `mm` or `bmm`."""
    return AtenProduct(a, b, operator, out=out, out_dtype=out_dtype)


def _parse_added(
    operator: str,
    bias: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    out: Tensor | None = None,
    in_place: bool = False,
    use_gelu: bool | None = None,
) -> AtenProduct:
    """Parse the arguments of `addmm`, `baddbmm`, `addbmm` or `_addmm_activation`."""
    return AtenProduct(
        a, b, operator, bias, alpha, beta, bias if in_place else out, in_place, out_dtype, use_gelu
    )


def _small_plain(a: Tensor, b: Tensor, _: object = None) -> bool:
    """Return whether no level takes this call of `mm` or `bmm`."""
    return a.dtype not in ROUTED_DTYPES or (size := a.numel()) * b.numel() < LEAST_SIZES or _is_thin(size, b)


def _small_added(bias: Tensor, a: Tensor, b: Tensor, _: object = None) -> bool:
    """Return whether no level takes this call of a product with a bias.

    The test is written out, since every small product pays for it.
    """
    return a.dtype not in ROUTED_DTYPES or (size := a.numel()) * b.numel() < LEAST_SIZES or _is_thin(size, b)


def _is_thin(size: int, b: Tensor) -> bool:
    """Return whether a large B meets too few of A's `size` values, as in decoding."""
    shape = b.shape
    if len(shape) < 2:
        return True
    if (2 if b.dtype is torch.float32 else 8) * size * shape[-1] >= MIN_FLOPS:
        return False
    # A batch with a long K is worth an estimate, though its FLOPs are few.
    return len(shape) != 3 or not is_long_batch(shape[0], size // (shape[0] * shape[1]), shape[2], shape[1])


_taken = partial(Taken, flags=flag_reader)


def _forms(name: str) -> dict[str, Taken]:
    """Return an operator's overloads by name, each with its parser and its test for small calls."""
    forms = (name + each for each in ("", ".out", ".dtype", ".dtype_out"))
    if "add" not in name:
        return dict.fromkeys(forms, _taken(partial(_parse_plain, name), _small_plain))
    in_place = _taken(partial(_parse_added, name, in_place=True), _small_added)
    return dict.fromkeys(forms, _taken(partial(_parse_added, name), _small_added)) | {f"{name}_": in_place}


# `nn.TransformerEncoderLayer` calls this for inference, and its kernel goes straight to BLAS.
_ACTIVATED = _taken(partial(_parse_added, "addmm", use_gelu=False), _small_added)

TAKEN = {
    **{form: taken for name in RANKS for form, taken in _forms(name).items()},
    **dict.fromkeys(("_addmm_activation", "_addmm_activation.out"), _ACTIVATED),
}

CALLERS = (
    "_euclidean_dist",
    "_trilinear",
    "linalg_matrix_exp",
    "_native_multi_head_attention",
    "_transformer_encoder_layer_fwd",
    "_grouped_mm",
)
"""The operators whose kernels call those above, so that a prediction must look inside them."""


def _count_with_vector(_: Tensor, *arguments: Tensor) -> Counted:
    a, vector = arguments[-2:]
    product = Product(torch.atleast_2d(a), vector[:, None])
    return Counted(
        product.label, product.flops, "a product with a vector is bound by memory", out_of_reach=False
    )


COUNTED: dict[str, Callable[..., Counted]] = dict.fromkeys(
    ("addmv", "addmv.out", "addmv_", "dot", "vdot"), _count_with_vector
)
"""The products with a vector, which the report counts. `mv` calls `addmv_`."""
