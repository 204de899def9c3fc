"""Keep what torch.compile stores on disk under the drop-in apart from what it stores without.

A composite's hook changes what is traced. And `max-autotune` picks its own kernel over PyTorch's by timings
that it keeps, so with cuBLAS's time it would pass over ours.
"""

from functools import cache

import torch

from dotwise.runtime import compat

_marks: dict[str, str] = {}
"""By operator."""


def mark(operator: str, hooked: bool) -> None:
    _tag_timings()
    settings, own = torch.compiler.config, f"+dotwise {operator}"
    _marks[operator] = own * hooked
    settings.cache_key_tag = settings.cache_key_tag.replace(own, "") + _marks[operator]


@cache
def _tag_timings() -> None:
    """Their keys leave out that setting."""
    compat.tag_tuned_timings(lambda: "".join(sorted(_marks.values())))
