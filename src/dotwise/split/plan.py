"""How the split pass reads an operand, and how long that takes.

An operand is read `across` if neighbours in memory belong to different rows. It is narrow if it has 16 bits,
and streamed if the product kernel splits it in registers. A sector is the eight float32 values that memory
delivers at the least. An operand's `step` is how many values memory delivers for each that is wanted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from dotwise.numerics.schemes import Scheme
from dotwise.split.operand import SECTOR_FLOATS, Operand

GATHER_KERNEL = "dotwise_gather"

STEP = 1.0e-6
"""The seconds that a program of the split pass waits for each block."""
ACROSS = 1.5
"""How many times as long the split pass takes to read across rows as along them."""
CACHED = 0.7
"""The share of a sector's cost that each program pays, where several want some of its values."""


@dataclass(frozen=True)
class Block:
    """What a program of the split pass reads at once."""

    rows: int
    depth: int
    whole: bool = False
    """Whether it holds its rows from end to end, so that they are read only once."""


MANY_ROWS = 2**14
"""With this many rows, programs that read whole cache lines across them still fill the GPU."""

LONE_ACROSS = Block(8, 1024)
"""The block for long rows of a lone, smaller operand. It has few programs, so each must keep more loads in
flight."""


def split_kernel(scheme: Scheme) -> str:
    """Return the split pass's name in routes and warnings."""
    return f"dotwise_split[{scheme.name}]"


def split_blocks(operands: Sequence[Operand], k: int, smaller: bool = False) -> tuple[Block, ...]:
    """Choose the blocks of operands that one launch splits, or of the `smaller` one where the other is
    streamed."""
    crowded = any(each.across for each in operands)
    if smaller and crowded and k >= LONE_ACROSS.depth:
        return (_for_itemsize(LONE_ACROSS, operands[0]),)
    return tuple(_block(each, k, crowded) for each in operands)


def split_time(operands: Sequence[tuple[Operand, int]], k: int, scheme: Scheme, bandwidth: float) -> float:
    """Return the seconds to split these operands, each given with its number of elements, in slices of depth
    k."""
    size = scheme.pieces * scheme.format.itemsize
    traffic = sum((x.itemsize + size) * elements * _slowness(x, k) for x, elements in operands)
    steps = max((2 * ceil(k / _block(x, k, crowded=False).depth) for x, _ in operands), default=0)
    return max(traffic / bandwidth, steps * STEP)


def _block(operand: Operand, k: int, crowded: bool) -> Block:
    """Choose an operand's block. Few rows at a time keep its second read in the cache.

    A launch that reads across rows is `crowded`: few of its programs fit an SM, so each must read more.
    """
    if operand.across:
        is_wide = k <= 512 or operand.rows >= MANY_ROWS
        return Block(32, 128, whole=k <= 128) if is_wide else _for_itemsize(Block(16, 256), operand)
    if k <= 128 or 512 < k <= 4096:
        depth = 1 << max(k - 1, 127).bit_length()
        return Block(2 if crowded and k > 2048 else 4096 // depth, depth, whole=True)
    return Block(16, 128) if k <= 512 else Block(1, 4096 if crowded else 2048)


def _for_itemsize(across: Block, operand: Operand) -> Block:
    """Return a block that is as many bytes across, whatever the operand's type."""
    return Block(2 * across.rows, across.depth // 2) if operand.is_narrow else across


def _slowness(operand: Operand, k: int) -> float:
    """Return how much longer than a contiguous operand this one takes to read.

    Where neither stride is 1, the gaps are fetched too, up to a whole sector for each value. A stride of 0 is
    taken at that worst.
    """
    if operand.k_stride == 1:
        return 1
    if operand.across:
        return ACROSS
    if not min(operand.row_stride, operand.k_stride):
        return SECTOR_FLOATS
    if operand.k_stride < operand.row_stride:
        return operand.step
    return max(operand.step, CACHED * SECTOR_FLOATS / _block(operand, k, crowded=False).rows)
