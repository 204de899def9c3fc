"""Keep what torch.compile stores on disk under one state of the drop-in apart from that of any other.

The hook on attention changes what is traced. And `max-autotune` picks its own kernel over PyTorch's by
timings that it keeps, so with cuBLAS's time it would pass over ours. `regions` tracks the running modules to
which `assign` has given a precision.
"""

from functools import cache

from dotwise.runtime import choices, regions
from dotwise.runtime.compat import inductor


@cache
def keep_apart() -> None:
    """Add the drop-in's state to the keys of Inductor's caches, once."""
    inductor.tag_caches(_describe_state)


def _describe_state() -> str:
    on, precision, ops = choices.in_force().choice
    words = [precision or "on", *(("all",) if ops is None else ops)] * on
    return " ".join(words + ["assigned"] * regions.in_use)
