"""Tell whether `torch.compile` has been at work, so that the report can leave that time out.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

import sys

from dotwise.runtime.compat.feature import Feature

_COUNTING = Feature("the report counts the time of compiling again as the program's own")


@_COUNTING.or_else(int)
def count_compilations() -> int:
    """Return a number that grows whenever torch.compile compiles a function."""
    if "torch._dynamo.utils" not in sys.modules:
        return 0
    from torch._dynamo.utils import counters

    return counters.get("frames", {}).get("total", 0)  # type: ignore[call-overload]
