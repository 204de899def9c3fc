"""Work out how long the busiest program of a persistent kernel runs, in the order of `kernels.addressing`.

A program holds a tile of queries, or of keys, and walks over blocks of the other. Under a causal mask the
tiles differ in length. So the heads are taken in **head groups**, whose operands fit in the L2 cache
together, and a group's longest tiles come first. Programs take tiles in turns, every second turn in reverse
order. `problem.batch[-1]` query heads share each key head.
"""

from typing import NamedTuple

import numpy

from dotwise.ops.attention.problem import Problem

OPENING = 4
"""About how many blocks' time it takes to open and to close a tile."""
HEAD_GROUPS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
"""The sizes of head group that are tried."""
PLAYED = 2**13
"""Only this many tiles are simulated. More are taken to be shared out as evenly."""


class Work(NamedTuple):
    """The tiles of one main kernel, which are the same for each head."""

    heads: int
    blocks: numpy.ndarray
    """The number of blocks that each tile of a head meets, the most first."""


def find_work(problem: Problem, rows: int, block: int, of_keys: bool) -> Work:
    """Count the blocks that each tile of `rows` tokens meets. The tiles are of queries, or `of_keys`."""
    starts = numpy.arange(0, problem.keys if of_keys else problem.queries, rows)
    if of_keys:
        blocks = numpy.maximum(-(-problem.queries // block) - starts // block * problem.causal, 0)
        return Work(problem.key_heads, blocks * problem.batch[-1])
    seen = numpy.minimum(starts[::-1] + (rows if problem.causal else problem.keys), problem.keys)
    return Work(problem.heads, -(-seen // block))


def busiest(work: Work, head_group: int, programs: int, opening: float = OPENING) -> float:
    """Return the busiest program's work, in blocks."""
    costs, tiles = work.blocks + opening, len(work.blocks)
    if costs[0] == costs[-1]:
        return float(-(-work.heads * tiles // programs) * costs[0])
    heads = min(work.heads, max(PLAYED // tiles, head_group))
    numbers = numpy.arange(heads * tiles)
    first = numbers // (head_group * tiles) * head_group
    taken = costs[(numbers - first * tiles) // numpy.minimum(head_group, heads - first)]
    turns, places = numpy.divmod(numbers, programs)
    loads = numpy.bincount(numpy.where(turns % 2, programs - 1 - places, places), taken)
    return float(loads.max()) * work.heads / heads


def best_head_group(work: Work, most: int, programs: int) -> int:
    """Pick the head-group size that balances the SMs, up to the `most` heads that fit in the cache."""
    choices = sorted({min(each, most, work.heads) for each in (*HEAD_GROUPS, most)})
    return min(choices, key=lambda each: busiest(work, each, programs))
