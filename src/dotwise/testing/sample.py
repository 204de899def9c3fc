"""A few elements of a product, each with its own row and column, for a closer look than matmuls allow.

A scheme cuts each value into pieces, and its `corrections` are the products with a low piece. A format is
`narrow` if its range is smaller than float32's.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dotwise.emulate.numbers import Array, nth_piece, round_to
from dotwise.emulate.operands import Operands
from dotwise.numerics.schemes import TF32, Scheme

# A sample has about `MOST_PRODUCTS` / K elements, and at least `FEWEST_ELEMENTS` where there are that many.
MOST_PRODUCTS = 2**19
FEWEST_ELEMENTS = 16


@dataclass(frozen=True)
class Sample:
    """The sampled elements, each with its row of a, its column of b and its value of c."""

    places: Tensor
    """The elements' indices in the flattened result."""
    rows: Array
    columns: Array
    c: Array | None

    @cached_property
    def products(self) -> Array:
        """Return the K exact products of each element."""
        return self.rows.astype(np.float64) * self.columns

    def of(self, x: Tensor) -> Array:
        """Return the sampled elements of a tensor that has the result's shape."""
        return x.take(self.places).cpu().numpy()

    def first_products(self, scheme: Scheme) -> Array:
        """Return the products of the operands' first pieces."""
        x, y = (_piece(each, scheme, 0) for each in (self.rows, self.columns))
        return x.astype(np.float64) * y

    def splitting_error(self, scheme: Scheme) -> Array:
        """Return the error of a scheme whose additions were exact."""
        x, y = ([_piece(each, scheme, i) for i in range(scheme.pieces)] for each in (self.rows, self.columns))
        kept = sum(x[i].astype(np.float64) * y[j] for i, j in ((0, 0), *scheme.corrections))
        return (kept - self.products).sum(1)


def _piece(values: Array, scheme: Scheme, index: int) -> Array:
    # Once scaled, float16 keeps as many bits as TF32.
    scheme = replace(scheme, format=TF32) if scheme.format.narrow else scheme
    # `tl_dot` cuts by hand, and then truncates a value that would round to Inf.
    return round_to(nth_piece(values, scheme, index, by_hand=True), scheme.format, "truncate")


def take_sample(operands: Operands, chosen: Tensor, rank: Tensor, most: int = MOST_PRODUCTS) -> Sample:
    """Return a sample of the chosen elements that rank highest, in the order of their rank."""
    count = min(most, max(FEWEST_ELEMENTS, MOST_PRODUCTS // max(operands.k, 1)), int(chosen.sum()))
    places = torch.where(chosen, rank.nan_to_num(torch.inf), -1).flatten().topk(count).indices
    *batch, row, column = map(torch.from_numpy, np.unravel_index(places.cpu().numpy(), operands.matrices))
    a, b = operands.broadcast()
    c = None if operands.c is None else operands.c.take(places).cpu().numpy()
    return Sample(places, a[(*batch, row)].cpu().numpy(), b[(*batch, column)].cpu().numpy(), c)
