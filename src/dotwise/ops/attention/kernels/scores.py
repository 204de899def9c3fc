"""From the products of queries and keys to weights: the scale, masks, exponentials and dropout.

`queries` and `keys` are indices that broadcast together, so these steps serve a block and its transpose alike.
"""

from math import e, log2

import triton
import triton.language as tl

from dotwise.numerics import attention
from dotwise.ops.attention.kernels.addressing import Buffers, Geometry, Head, open_head
from dotwise.ops.attention.kernels.layouts import span
from dotwise.ops.attention.kernels.sums import TINY

LOG2_E = tl.constexpr(log2(e))
MOST_SCORE_LOSS = tl.constexpr(attention.MOST_SCORE_LOSS)
STEP, FIRST_MIXER, SECOND_MIXER = map(tl.constexpr, attention.MIXERS)


@triton.jit
def open_mask(buffers: Buffers, geometry: Geometry, head: tl.tensor) -> Head:
    return open_head(buffers.mask, geometry.mask, geometry, head, geometry.queries)


@triton.jit
def load_mask(mask: Head, geometry: Geometry, queries: tl.tensor, keys: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Anything, if there is none."""
    block = keys
    if FORM.biased or FORM.boolean:
        across = keys if FORM.mask_adjacent else keys.to(tl.int64) * geometry.mask_step
        pointers = mask.base + queries.to(tl.int64) * mask.stride + across
        block = tl.load(pointers, (queries < geometry.queries) & (keys < geometry.keys), 0)
    return block


@triton.jit
def store_bias_grad(
    buffers: Buffers, geometry: Geometry, head: tl.tensor, queries: tl.tensor, keys: tl.tensor, slopes: tl.tensor
) -> None:
    """It is contiguous, and has every head."""
    own = buffers.bias_grad + head.to(tl.int64) * geometry.queries * geometry.keys
    inside = (queries < geometry.queries) & (keys < geometry.keys)
    tl.store(own + queries.to(tl.int64) * geometry.keys + keys, slopes, inside, eviction_policy="evict_first")


@triton.jit
def score_factor(unit: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """From a row's products to its scores. It is never 0, which would turn a masked score into NaN."""
    factor = unit * tl.abs(scale)
    return tl.where(factor < TINY, TINY, factor)


@triton.jit
def sign_of(scale: tl.tensor) -> tl.tensor:
    return tl.where(scale < 0, -1.0, 1.0)


@triton.jit
def score_allowance(top: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The largest `score_factor` at which faint values do no harm to a row with about this largest score."""
    allowed = tl.minimum(tl.maximum(tl.abs(top), 1.0) * FORM.share, MOST_SCORE_LOSS)
    return allowed * (1 / (FORM.scheme.loss * FORM.keys.size))


@triton.jit
def find_scores(
    products: tl.tensor,
    factor: tl.tensor,
    mask: tl.tensor,
    geometry: Geometry,
    rows: tl.tensor,
    start: tl.tensor,
    on_edge: tl.tensor,
    OF_KEYS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Without a bias they still lack their factor, which `exponents` applies at no cost.

    The block's columns are the tokens from `start` on. Rows of keys past the last are not stored, nor masked.
    """
    scores = products
    if FORM.biased:
        scores = products * factor[:, None] + mask
    if FORM.boolean:
        scores = tl.where(mask != 0, products, float("-inf"))
    if on_edge:
        # On NVIDIA's matrix units these bits of a column are the thread's, and the rest are constants.
        columns = span(rows, products.shape[1])[1][None, :]
        own, fixed = columns & 6, columns & -7
        if OF_KEYS:
            seen = fixed >= (rows - geometry.diagonal - start)[:, None] - own
        else:
            seen = fixed <= (tl.minimum(rows + geometry.diagonal, geometry.keys - 1) - start)[:, None] - own
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def exponents(scores: tl.tensor, factor: tl.tensor, top: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """To base 2. With a bias, which may be huge, `top` is a score. Without, it is a whole exponent."""
    if FORM.biased:
        powers = (scores - top) * LOG2_E
    else:
        powers = scores * (factor * LOG2_E) - top
    return powers


@triton.jit
def draw_codes(seed: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Odd random int32. The product of a query's and a key's is independent along every row and column."""
    x = numbers * STEP + tl.load(seed)
    x = (x ^ (x.to(tl.uint64) >> 30).to(tl.int64)) * FIRST_MIXER
    x = (x ^ (x.to(tl.uint64) >> 27).to(tl.int64)) * SECOND_MIXER
    return (x >> 32).to(tl.int32) | 1


@triton.jit
def query_codes(buffers: Buffers, geometry: Geometry, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    return draw_codes(buffers.seed, head.to(tl.int64) * geometry.queries + queries)


@triton.jit
def key_codes(buffers: Buffers, keys: tl.tensor) -> tl.tensor:
    return draw_codes(buffers.seed, (-keys - 1).to(tl.int64))


@triton.jit
def is_kept(rows: tl.tensor, columns: tl.tensor, geometry: Geometry) -> tl.tensor:
    """From the codes of a block's rows and columns."""
    return rows[:, None] * columns[None, :] >= geometry.threshold
