"""The steps from the products of queries and keys to weights: the scale, masks, exponentials and dropout.

A block's `rows` are queries, and its columns are the keys from `start` on. With `OF_KEYS` the rows are keys,
and the columns are queries. For dropout, each query and each key has a random number, its code.

The products are of float16 pieces, cut from rows or channels that were scaled by a power of two. A descale is
that power's inverse. A faint value is one whose pieces lose bits, which costs a scaled sum at most the
scheme's `loss`.

The steps get the pass's pointers and scalars as `Buffers`, its sizes and strides as a `Geometry`, and the
options that are compiled in as `FORM`. `FORM.biased` is set if a float mask is added to the scores.
"""

from math import e, log2

import triton
import triton.language as tl

from dotwise.numerics import attention
from dotwise.ops.attention.kernels.addressing import Buffers, Geometry, Head, open_head
from dotwise.ops.attention.kernels.layouts import tile_indices
from dotwise.ops.attention.kernels.sums import LEAST_NORMAL

LOG2_E = tl.constexpr(log2(e))
MOST_SCORE_LOSS = tl.constexpr(attention.MOST_SCORE_LOSS)
LSE_ROUNDING = tl.constexpr(attention.LSE_ROUNDING)
STEP, FIRST_MIXER, SECOND_MIXER = map(tl.constexpr, attention.SPLITMIX64_FACTORS)


@triton.jit
def open_mask(buffers: Buffers, geometry: Geometry, head: tl.tensor) -> Head:
    """Return where this head's mask starts, with its stride along the queries."""
    return open_head(buffers.mask, geometry.mask, geometry, head, geometry.queries)


@triton.jit
def part_columns(rows: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Split each column index into two terms.

    On NVIDIA's GPUs the first is one value a thread, the second a constant.
    """
    columns = tile_indices(rows, BLOCK)[1][None, :]
    return columns & 6, columns & -7


@triton.jit
def locate_scores(
    head: Head,
    step: tl.tensor,
    geometry: Geometry,
    rows: tl.tensor,
    start: tl.tensor,
    BLOCK: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> tl.tuple:
    """Return pointers into one head of a tensor shaped like the scores, and a mask of those inside it."""
    if OF_KEYS:
        own, fixed = part_columns(rows, BLOCK)
        stride = head.stride.to(tl.int32).to(tl.int64)
        # A thread's two rows lie eight apart, so they share an address but for a constant.
        pointers = head.base + (own + start).to(tl.int64) * stride + (rows[:, None] & -9).to(tl.int64) * step
        pointers = pointers + fixed.to(tl.int64) * stride + (rows[:, None] & 8).to(tl.int64) * step
        inside = fixed < tl.where(rows[:, None] < geometry.keys, geometry.queries - start - own, 0)
    else:
        keys = start + tile_indices(rows, BLOCK)[1][None, :]
        pointers = head.base + rows[:, None].to(tl.int64) * head.stride + keys.to(tl.int64) * step
        inside = (rows[:, None] < geometry.queries) & (keys < geometry.keys)
    return pointers, inside


@triton.jit
def load_mask(
    mask: Head,
    geometry: Geometry,
    rows: tl.tensor,
    start: tl.tensor,
    BLOCK: tl.constexpr,
    OF_KEYS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Load the mask's block, or return a dummy when there is no mask."""
    block = rows
    if FORM.biased or FORM.boolean:
        pointers, inside = locate_scores(
            mask, 1 if FORM.mask_adjacent else geometry.mask_step, geometry, rows, start, BLOCK, OF_KEYS
        )
        block = tl.load(pointers, inside, 0)
    return block


@triton.jit
def store_bias_grad(
    buffers: Buffers,
    geometry: Geometry,
    head: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    ds: tl.tensor,
    OF_KEYS: tl.constexpr,
) -> None:
    """Store a block of the bias's gradient, which has a full matrix for every head."""
    pitch = geometry.bias_pitch
    own = Head(buffers.bias_grad + head.to(tl.int64) * geometry.queries * pitch, pitch, geometry.queries)
    pointers, inside = locate_scores(own, 1, geometry, rows, start, ds.shape[1], OF_KEYS)
    tl.store(pointers, ds, inside, eviction_policy="evict_first")


@triton.jit
def score_factor(descale: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return the factor from a row's products to its scores.

    It is never 0, which would turn -Inf into NaN.
    """
    factor = descale * tl.abs(scale)
    return tl.where(factor < LEAST_NORMAL, LEAST_NORMAL, factor)


@triton.jit
def sign_of(scale: tl.tensor) -> tl.tensor:
    return tl.where(scale < 0, -1.0, 1.0)


@triton.jit
def score_allowance(row_max: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Return the largest `score_factor` at which faint values do no harm to a row with about this maximum."""
    allowed = tl.minimum(tl.maximum(tl.abs(row_max), 1.0) * FORM.share, MOST_SCORE_LOSS)
    return allowed * (1 / (FORM.scheme.loss * FORM.keys.size))


@triton.jit
def lacks_keys(gap: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """Return whether the saved `lse` covers keys outside this call, from its `gap` to the recomputed one."""
    rounding = (tl.abs(lse) + 1) * LSE_ROUNDING
    return (tl.abs(gap) > rounding) & (rounding < 1)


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
    """Apply the mask or the bias to a block's products.

    Without a bias the scores still lack their factor, which `shifted_scores` applies at no cost. Rows of keys
    past the last are not masked, since nothing of them is stored.
    """
    scores = products
    if FORM.biased:
        scores = products * factor[:, None] + mask
    if FORM.boolean:
        scores = tl.where(mask != 0, products, float("-inf"))
    if on_edge:
        own, fixed = part_columns(rows, products.shape[1])
        if OF_KEYS:
            seen = fixed >= (rows - geometry.diagonal - start)[:, None] - own
        else:
            seen = fixed <= (tl.minimum(rows + geometry.diagonal, geometry.keys - 1) - start)[:, None] - own
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def shifted_scores(scores: tl.tensor, factor: tl.tensor, row_max: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Return the scores minus the row's maximum, in base 2.

    With a bias, which may be huge, `row_max` is a score. Without one, it is already a whole power of two.
    """
    if FORM.biased:
        powers = (scores - row_max) * LOG2_E
    else:
        powers = scores * (factor * LOG2_E) - row_max
    return powers


@triton.jit
def draw_codes(seed: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Draw odd random int32.

    The product of a query's and a key's is independent along every row and column.
    """
    x = numbers * STEP + tl.load(seed)
    x = (x ^ (x.to(tl.uint64) >> 30).to(tl.int64)) * FIRST_MIXER
    x = (x ^ (x.to(tl.uint64) >> 27).to(tl.int64)) * SECOND_MIXER
    return (x >> 32).to(tl.int32) | 1


@triton.jit
def query_codes(buffers: Buffers, geometry: Geometry, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Draw each of these queries' random number for dropout."""
    return draw_codes(buffers.seed, head.to(tl.int64) * geometry.queries + queries)


@triton.jit
def key_codes(buffers: Buffers, keys: tl.tensor) -> tl.tensor:
    """Draw each of these keys' random number for dropout, which all heads share."""
    return draw_codes(buffers.seed, (-keys - 1).to(tl.int64))


@triton.jit
def is_kept(rows: tl.tensor, columns: tl.tensor, geometry: Geometry) -> tl.tensor:
    """Return which weights dropout keeps, from the codes of a block's rows and columns."""
    return rows[:, None] * columns[None, :] >= geometry.threshold
