"""The arguments of every attention kernel, and how a program finds its head, its tile and its blocks.

Heads are numbered through four dimensions, of which the last runs over the query heads that share a key head.
A head's channels lie side by side in memory, and a kernel holds them as a tuple of chunks.
`FORM` holds what is compiled in: the scheme, the head sizes, the kind of mask, and dropout.

The `verdicts` are the guard's flags, one for each key head.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.layouts import tile_indices
from dotwise.split.addressing import batch_offset


class Buffers(NamedTuple):
    """The pointers and scalars of a pass. Where a pass lacks a buffer, any other stands in for it."""

    query: Any
    key: Any
    value: Any
    mask: Any
    seed: Any
    out: Any
    lse: Any
    """Each query's log-sum-exp of its scores."""
    grad: Any
    query_grad: Any
    key_grad: Any
    value_grad: Any
    bias_grad: Any
    scale: Any
    gain: Any
    """The factor on the weights that dropout keeps."""
    key_descales: Any
    value_descales: Any
    """The fields `key_descales` and `value_descales` hold the inverse scales of the channels of the two
    operands that were split last."""
    codes: Any
    """Each key's random number for dropout."""
    verdicts: Any
    """The guard's flags, for the whole call and for each key head."""
    statistics: Any
    """What the dQ kernel leaves of each query for the dK and dV kernel."""


class Strides(NamedTuple):
    """A tensor's strides along the four dimensions that number the heads, and along the tokens."""

    batch: Any
    token: Any


class Geometry(NamedTuple):
    """The sizes and strides of a pass."""

    batch: Any
    """The sizes of the four dimensions that number the heads."""
    heads: Any
    """The number of query heads in the whole batch."""
    queries: Any
    keys: Any
    padded_queries: Any
    padded_keys: Any
    pitch: Any
    """The length of a head's padded log-sum-exp."""
    bias_pitch: Any
    """The padded length of a row of the bias's gradient."""
    diagonal: Any
    """A query sees the keys up to this many places after its own."""
    threshold: Any
    """Dropout keeps a weight if the product of its query's and its key's code reaches this."""
    mask_step: Any
    """The mask's stride along the keys. The fields below are `Strides`."""
    mask: Any
    query: Any
    key: Any
    value: Any
    out: Any
    grad: Any
    query_grad: Any
    key_grad: Any
    value_grad: Any


class Order(NamedTuple):
    """The order in which tiles are taken.

    The heads of a group fit in L2 together, and take their tiles in step.
    """

    heads: Any
    tiles: Any
    """The number of tiles in each head."""
    head_group: Any
    """The number of heads in a group."""


class Head(NamedTuple):
    """The tokens of one head of one tensor."""

    base: Any
    stride: Any
    tokens: Any


@triton.jit
def find_tile(number: tl.tensor, order: Order, ROWS: tl.constexpr, OF_KEYS: tl.constexpr) -> tl.tuple:
    """Return a tile's head and its first row.

    Under a causal mask, a head group's longest tiles come first.
    """
    first = number // (order.head_group * order.tiles) * order.head_group
    place, count = number - first * order.tiles, tl.minimum(order.head_group, order.heads - first)
    turn = place // count
    return first + place % count, (turn if OF_KEYS else order.tiles - 1 - turn) * ROWS


class KeyRange(NamedTuple):
    """The keys that a tile of queries sees. They start at 0, and need masking from the block at `edge` on."""

    edge: Any
    end: Any


class QueryRange(NamedTuple):
    """The queries that see a tile of keys. Their blocks start at `begin`, and need masking before `edge`."""

    begin: Any
    edge: Any


@triton.jit
def seen_keys(geometry: Geometry, first: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> KeyRange:
    """Return the keys that the `ROWS` queries from `first` on see."""
    edge = tl.minimum(first + geometry.diagonal + 1, geometry.keys) // BLOCK * BLOCK
    return KeyRange(edge, tl.minimum(first + ROWS + geometry.diagonal, geometry.keys))


@triton.jit
def seeing_queries(
    geometry: Geometry, first: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> QueryRange:
    """Return the queries that see any of the `ROWS` keys from `first` on."""
    start = tl.maximum(first - geometry.diagonal, 0) // BLOCK * BLOCK
    return QueryRange(tl.minimum(start, geometry.padded_queries), first + ROWS - 1 - geometry.diagonal)


@triton.jit
def open_head(x: tl.tensor, strides: Strides, geometry: Geometry, head: tl.tensor, tokens: tl.tensor) -> Head:
    """Return where one head of the tensor `x` starts, with its stride and its number of tokens."""
    return Head(x + batch_offset(head, geometry.batch, strides.batch), strides.token, tokens)


@triton.jit
def locate(head: Head, tokens: tl.tensor, channels: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Return the pointers to these tokens and channels, and a mask of those that lie inside the head."""
    pointers = head.base + tokens[:, None].to(tl.int64) * head.stride + channels[None, :]
    return pointers, (tokens[:, None] < head.tokens) & (channels[None, :] < SIZE)


@triton.jit
def locate_chunk(head: Head, tokens: tl.tensor, CHUNK: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    """Return the pointers to one chunk of these tokens' channels, and a mask of those that exist."""
    rows, channels = tile_indices(tokens, CHANNELS.width)
    return locate(head, rows, channels + CHUNK * CHANNELS.width, CHANNELS.size)


@triton.jit
def load_rows(head: Head, tokens: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """Load these tokens as a tuple of chunks of channels, with zeros outside the head."""
    chunks = ()
    for chunk in tl.static_range(tl.constexpr(CHANNELS.chunks)):
        pointers, inside = locate_chunk(head, tokens, chunk, CHANNELS)
        chunks = chunks + (tl.load(pointers, inside, 0.0),)
    return chunks


@triton.jit
def load_lse(buffers: Buffers, geometry: Geometry, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Load the saved log-sum-exp of these queries, or 0 for those past the last."""
    own = buffers.lse + head.to(tl.int64) * geometry.pitch
    return tl.load(own + queries, queries < geometry.queries, 0.0)


@triton.jit
def filled_like(like: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    """Return a float32 tensor of one value, in the shape and layout of these indices."""
    return tl.where(like == like, VALUE, 0.0)
