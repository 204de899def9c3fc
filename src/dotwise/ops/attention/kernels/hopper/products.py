"""A consumer's asynchronous products. Each is started, and waited for once other work has been done.

A consumer holds its part of a `TILE` of `rows` tokens in pieces, of which `in_registers` stay out of shared
memory. Each consumer's part is `GROUP_ROWS` rows. The other operands stream past the tile, a `block` of
tokens at a time, and a head's channels come in chunks of one width. A `Geometry` holds the pass's sizes and
strides, and `FORM` the options that are compiled in. Among those is the scheme, whose `order` lists the pairs
of pieces to multiply, and whose `steps` is None if it has a single product.

A `Term` is a block of weights, scaled and split. Its `ratio` rescales the running `Sum`, whose `mass` adds up
each block's largest weight. A descale is the inverse of the power of two by which a row or a channel was
scaled.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from dotwise.ops.attention.kernels.addressing import Geometry
from dotwise.ops.attention.kernels.constants import GROUP_ROWS
from dotwise.ops.attention.kernels.hopper.producer import find_piece
from dotwise.ops.attention.kernels.sums import Sum, Term
from dotwise.split.hopper.blocks import sums_layout
from dotwise.split.hopper.rings import barrier

WARPGROUP_ROWS = gl.constexpr(GROUP_ROWS)


@gluon.jit
def own_rows(first: gl.tensor, BLOCK: gl.constexpr) -> gl.tensor:
    """Return a consumer's 64 row indices from `first` on, laid out as its accumulator's rows."""
    return first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, sums_layout(BLOCK)))


@gluon.jit
def own_columns(start: gl.tensor, BLOCK: gl.constexpr) -> gl.tensor:
    """Return a block's column indices from `start` on, laid out as the accumulator's columns."""
    return start + gl.arange(0, BLOCK, gl.SliceLayout(0, sums_layout(BLOCK)))


@gluon.jit
def as_operand(x: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """Give a tile the layout of the A operand of a product with the given number of columns."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, sums_layout(WIDTH), 2), assert_trivial=True)


@gluon.jit
def pack(x: gl.tensor) -> gl.tensor:
    """Pack two float16 into each int32, as registers hold them. A loop would carry each half by itself."""
    first, second = gl.split(x.reshape([x.shape[0], x.shape[1] // 2, 2]))
    return gl.inline_asm_elementwise(
        "mov.b32 $0, {$1, $2};", "=r,h,h", [first, second], gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def unpack(pairs: gl.tensor) -> gl.tensor:
    """Undo `pack`, and return the float16 values."""
    twice = gl.join(pairs, pairs).reshape([pairs.shape[0], 2 * pairs.shape[1]])
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], gl.float16, is_pure=True, pack=2)


@gluon.jit
def allocate_held_smem(CHANNELS: gl.constexpr, FORM: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """Allocate each consumer's shared memory for the held pieces that its registers have no room for."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([WARPGROUP_ROWS, CHANNELS.width], gl.float16)
    COUNT: gl.constexpr = (FORM.scheme.pieces - TILE.in_registers) * CHANNELS.chunks
    smem = ()
    for _ in gl.static_range(gl.constexpr(TILE.groups)):
        if COUNT > 0:
            smem = smem + (
                (gl.allocate_shared_memory(gl.float16, [COUNT, WARPGROUP_ROWS, CHANNELS.width], LAYOUT),),
            )
        else:
            smem = smem + ((),)
    return smem


@gluon.jit
def place_held(held: gl.tuple, smem: gl.tuple, TILE: gl.constexpr) -> gl.tuple:
    """Put the held pieces in registers or shared memory.

    The first, which most products take, gets registers first.
    """
    chunks = ()
    for chunk in gl.static_range(len(held)):
        pieces = ()
        for piece in gl.static_range(len(held[chunk])):
            if piece < TILE.in_registers:
                pieces = pieces + (pack(held[chunk][piece]),)
            else:
                pieces = pieces + (smem[0].index((piece - TILE.in_registers) * len(held) + chunk),)
                pieces[piece].store(held[chunk][piece])
        chunks = chunks + (pieces,)
    if len(smem) > 0:
        hopper.fence_async_shared()
        barrier()
    return chunks


@gluon.jit
def rewrite_registers(held: gl.tuple, geometry: Geometry, TILE: gl.constexpr) -> gl.tuple:
    """Write the pieces in registers again, by an exclusive or with a zero that the compiler cannot know.

    Without this, Triton 3.6's ptxas gives the registers of an operand that a loop leaves unchanged to a later
    product.
    """
    chunks = ()
    for chunk in gl.static_range(len(held)):
        pieces = ()
        for piece in gl.static_range(len(held[chunk])):
            if piece < TILE.in_registers:
                pieces = pieces + (held[chunk][piece] ^ (geometry.diagonal >> 31),)
            else:
                pieces = pieces + (held[chunk][piece],)
        chunks = chunks + (pieces,)
    return chunks


@gluon.jit
def start_rows(
    held: gl.tuple, blocks: gl.base_value, stage: gl.tensor, SCHEME: gl.constexpr, SIDE: gl.constexpr
) -> gl.base_value:
    """Start held @ block.T, with the products in the order of `portable.multiply_rows`."""
    BLOCK: gl.constexpr = blocks.shape[1]
    CHUNKS: gl.constexpr = len(held)
    total = hopper.warpgroup_mma_init(gl.zeros([WARPGROUP_ROWS, BLOCK], gl.float32, sums_layout(BLOCK)))
    for each in gl.static_range(gl.constexpr(SCHEME.products)):
        for chunk in gl.static_range(CHUNKS):
            block = find_piece(blocks, stage, chunk, SCHEME.order[each][1 - SIDE], CHUNKS, SCHEME.pieces)
            own = held[chunk][SCHEME.order[each][SIDE]]
            if own.dtype == gl.int32:
                own = as_operand(unpack(own), BLOCK)
            total = hopper.warpgroup_mma(
                own, block.permute((1, 0)), total, use_acc=each + chunk > 0, is_async=True
            )
    return total


@gluon.jit
def wait_for_product(started: gl.base_value, LATER: gl.constexpr = 0) -> gl.tensor:
    """Wait for a product. `LATER` counts the later products that may still be running."""
    return hopper.warpgroup_mma_wait(LATER, deps=[started])


@gluon.jit
def add_term(before: Sum, term: Term, blocks: gl.base_value, stage: gl.tensor, SCHEME: gl.constexpr) -> Sum:
    """Add a block's term to a sum, with the arithmetic of `portable.add_term`."""
    CHUNKS: gl.constexpr = len(before.chunks)
    pieces, chunks = (), ()
    for piece in gl.static_range(len(term.pieces)):
        pieces = pieces + (as_operand(term.pieces[piece], blocks.shape[2]),)
    for chunk in gl.static_range(CHUNKS):
        total = (
            before.chunks[chunk] * term.ratio if SCHEME.steps is None else gl.zeros_like(before.chunks[chunk])
        )
        running = hopper.warpgroup_mma_init(total)
        for each in gl.static_range(gl.constexpr(SCHEME.products)):
            block = find_piece(blocks, stage, chunk, SCHEME.order[each][1], CHUNKS, SCHEME.pieces)
            running = hopper.warpgroup_mma(
                pieces[SCHEME.order[each][0]],
                block,
                running,
                use_acc=each > 0 or SCHEME.steps is None,
                is_async=True,
            )
        total = hopper.warpgroup_mma_wait(0, deps=(running,) + pieces)[0]
        chunks = chunks + (total if SCHEME.steps is None else before.chunks[chunk] * term.ratio + total,)
    return Sum(chunks, term.descale, term.mass)
