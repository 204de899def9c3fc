"""A product as a `Call`, which is how the drop-in, the report and the benchmark see it.

Each operand is described by a `Strided`, its shape, strides and alignment, and an `Addition` holds the bias,
alpha and beta. With `mixed`, 16-bit operands count as their float32 values. A product with its own transpose
may be mirrored: one triangle is computed, and stored twice. A level's `fast` scheme is the one that it takes
where that beats PyTorch.

For `--check`, a judge holds the result's exact values in float64, and the magnitudes that its error bound
multiplies. `begin_alike` tells whether two tensors start at the same element of one storage. A complex
product's bound is `COMPLEX_FACTOR` times that of its real form.
"""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from dotwise.hardware import Gpu, devices
from dotwise.numerics.bounds import COMPLEX_FACTOR, relative_bound
from dotwise.numerics.judge import Judge
from dotwise.numerics.schemes import Level
from dotwise.ops.base import Call, ErrorBaseline
from dotwise.ops.gemm import cost, pipeline
from dotwise.ops.gemm.arguments import as_matrices, result_shape
from dotwise.ops.gemm.lookup import ROUTED_DTYPES, find_route, find_route_on
from dotwise.ops.gemm.problem import NO_ADDITION, Addition, describe
from dotwise.ops.gemm.reference import judge_product
from dotwise.ops.gemm.route import Route
from dotwise.runtime.compat import storage
from dotwise.runtime.shapes import Strided, format_sizes

QUICK_ROWS, QUICK_MATRICES = 64, 4
"""The rows and the matrices that a quick judge computes in float64."""
JUDGED = 2**24
"""About how many elements of a result a judge holds, unless it is quick."""


@dataclass(slots=True)
class Product(Call[Route]):
    """The call a @ b, with the shapes of `torch.matmul`."""

    a: Tensor
    b: Tensor

    is_mixed = False
    bound_relative_to = "|a| @ |b|"
    new_shape_host = 90e-6

    def __str__(self) -> str:
        return f"{tuple(self.a.shape)} @ {tuple(self.b.shape)}, {self.a.dtype} on {self.a.device}"

    @property
    def label(self) -> str:
        return format_sizes(self.extents())

    @property
    def flops(self) -> float:
        return (8 if self.a.is_complex() else 2) * prod(self.extents())

    def extents(self) -> tuple[int, ...]:
        """Return the batch's sizes, and then M, N and K."""
        return (*result_shape(self.a.shape, self.b.shape), self.a.shape[-1])

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.a, self.b

    def addition(self) -> Addition:
        """Return the bias, alpha and beta, of which a plain product has none."""
        return NO_ADDITION

    def route(self, precision: str | None) -> Route:
        return find_route(self.a, self.b, precision, mixed=self.is_mixed).on(self.a, self.b)

    def run(self, route: Route) -> Tensor:
        return pipeline.run(route, self.a, self.b, NO_ADDITION, torch.float32, out=None)

    def run_pytorch(self) -> Tensor:
        return torch.matmul(self.a, self.b)

    def judge(self, quick: bool) -> Judge:
        a, b = as_matrices(*self.factors())
        if quick:
            return judge_product(a, b, self.addition(), QUICK_ROWS, QUICK_MATRICES)
        *batch, _, n = result_shape(a.shape, b.shape)
        return judge_product(a, b, self.addition(), -(-JUDGED // (prod(batch) * n)))

    def bound(self, route: Route) -> float | None:
        if route.problem is None:
            return None
        unit = card.target.unit if (card := route.request.card) else devices.matrix_unit(self.a.device)
        bound = relative_bound(route.scheme or route.precision.promised_scheme, route.problem.k, unit)
        return bound * COMPLEX_FACTOR if self.a.is_complex() else bound

    def error_baseline(self, route: Route) -> ErrorBaseline:
        """Compare with PyTorch's error, or with a model of float32's where PyTorch would use TF32."""
        return "pytorch" if route.request.setting == "ieee" else "model"

    def route_on(self, precision: str | None, gpu: Gpu) -> Route | None:
        if self.a.dtype not in ROUTED_DTYPES and not self.is_mixed:
            return None
        route = find_route_on(*(factors := self.factors()), precision, gpu, self.is_mixed)
        mirrors = route.may_mirror and self.addition().bias is None and storage.begin_alike(*factors)
        return route.mirrored if mirrors else route

    def unrouted_time(self, gpu: Gpu) -> float:
        problem = describe(*(Strided(x.shape, x.stride()) for x in self.factors()))
        return cost.torch_time_in(self.a.dtype.itemsize, problem, gpu.rates, gpu.sms)

    def least_seconds(self, route: Route) -> float | None:
        gpu, scheme = route.machine.gpu, route.precision
        if gpu is None or gpu.target.rates is None or route.problem is None:
            return None
        products = (scheme.fast if isinstance(scheme, Level) else scheme).products
        share = 0.5 if route.plan and route.plan.mirrored else 1
        return cost.least_seconds(route.problem, share * products, gpu.target.rates, gpu.sms)


class MixedProduct(Product):
    """The call a @ b, with float32 sums and a float32 result whatever the operands' dtypes."""

    is_mixed = True

    def run_pytorch(self) -> Tensor:
        return torch.matmul(self.a.float(), self.b.float())
