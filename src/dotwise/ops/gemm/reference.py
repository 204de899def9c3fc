"""Products in PyTorch operations: each scheme, for devices that run no kernels, and the float64 judge.

A scheme scales each row by 2^shift, cuts it into pieces, and multiplies those. Its `corrections` are the
products with a low piece. The guard recomputes each element that the pieces cannot give within its bound, and
an `Addition` holds the bias, alpha and beta.

A judge holds a result's exact values, and the magnitudes that its error bound multiplies. `U` is float32's
unit roundoff.
"""

from math import ceil

import torch
from torch import Tensor

from dotwise.numerics.bounds import U, underflow_bound
from dotwise.numerics.judge import Judge, as_float64
from dotwise.numerics.schemes import FP32, Scheme
from dotwise.ops.gemm.arguments import result_shape
from dotwise.ops.gemm.problem import Addition
from dotwise.split import host

COLUMNS = 512
"""The columns of B that are split at a time, which keeps their pieces in the CPU's cache."""


def multiply(a: Tensor, b: Tensor, scheme: Scheme, alpha: float = 1.0) -> Tensor:
    """Return alpha * a @ b for float32 tensors of two or more dimensions.

    Scales, pieces and guard are the kernels'. The sums are taken in float64, which none of PyTorch's settings
    coarsen, so the result shows a scheme's own error without that of a tensor core.
    """
    wide = _by_pieces(a, b, scheme) if scheme.pieces else a.double() @ b.double()
    product = wide.float()
    if alpha == 1:
        return product
    # On a CPU, PyTorch lets alpha bring a product back into range.
    in_range = product.isfinite() & (product.abs() >= 2.0**FP32.min_exponent)
    return torch.where(in_range, product * alpha, (wide * alpha).float())


def judge_product(
    a: Tensor, b: Tensor, addition: Addition, rows: int | None = None, matrices: int | None = None
) -> Judge:
    """Return a judge of alpha * a @ b + beta * bias, or of a sample of it.

    The rows are drawn at random, so that they follow no pattern of the data's. The matrices are evenly spread
    over the first dimension.
    """
    (bias, alpha, beta), shape = addition, result_shape(a.shape, b.shape)
    order = torch.randperm(shape[-2], generator=torch.Generator().manual_seed(0), device="cpu")
    chosen = order[:rows].to(a.device)
    spread = slice(None, None, ceil(shape[0] / matrices) if matrices and len(shape) > 2 else 1)

    def of_batch(x: Tensor) -> Tensor:
        return x[spread] if x.ndim == len(shape) else x

    def pick(result: Tensor) -> Tensor:
        return of_batch(result.reshape(shape))[..., chosen, :]

    k = a.shape[-1] * (1 + a.is_complex())
    x, y = as_float64(of_batch(a)[..., chosen, :]), as_float64(of_batch(b))
    exact, size = x @ y, x.abs() @ y.abs()
    slack, comparable = size.new_tensor(underflow_bound(k)), size.float().isfinite()
    if bias is not None or alpha != 1:
        added = exact.new_zeros(()) if bias is None else beta * as_float64(pick(bias.expand(shape)))
        exact, size = alpha * exact + added, abs(alpha) * size * (1 + 3 * U)
        # Each term meets up to three roundings: of its factor, of the product with that, and of the sum.
        slack = max(abs(alpha), 1) * slack * (1 + 3 * U) + 3 * U * (size + added.abs()) + underflow_bound(2)
        comparable &= (size + added.abs()).float().isfinite()
    return Judge(exact, size, slack, comparable, pick)


def _by_pieces(a: Tensor, b: Tensor, scheme: Scheme) -> Tensor:
    """Return a @ b in float64 from the scheme's pieces, with the guard's elements computed exactly."""
    k = a.shape[-1]
    x = host.row_statistics(a, scheme, k)
    rows = host.cut(a, x.shift, scheme)

    def times(part: Tensor) -> Tensor:
        y = host.row_statistics(part.mT, scheme, k)
        columns = host.cut(part.mT, y.shift, scheme)
        total = rows[0] @ columns[0].mT
        for i, j in scheme.corrections:
            total += rows[i] @ columns[j].mT
        total /= host.power_of_two(x.shift).double() * host.power_of_two(y.columns.shift).double()
        # Float64 holds a single term exactly, so that too is rounded once.
        again = torch.logical_or(*host.judge_elements(total.float(), x, y.columns, k, scheme))
        return torch.where(again, a.double() @ part.double(), total) if again.any() else total

    parts = [times(part) for part in b.split(COLUMNS, -1)]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]
