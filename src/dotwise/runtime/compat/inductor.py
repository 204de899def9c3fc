"""The keys of Inductor's caches, and the kernels that `max-autotune` chooses among.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dotwise.runtime.compat.feature import Feature, do_nothing
from dotwise.runtime.imports import after_import

_TAGGING = Feature("torch.compile may reuse what it has cached under another state of the drop-in")
_NARROWING = Feature("max-autotune may pick kernels of its own, which bypass the drop-in")


def tag_caches(describe: Callable[[], str]) -> None:
    """Add a text, read at each use, to the keys of compiled graphs and of the timings of `max-autotune`."""

    def tag() -> str:
        return f"+dotwise[{text}]" if (text := describe()) else ""

    _tag_graphs(tag)
    after_import("torch._inductor.codecache", partial(_tag_timings, tag))


@_TAGGING.or_else(do_nothing)
def _tag_graphs(tag: Callable[[], str]) -> None:
    """Turn `cache_key_tag` into a property, since an assigned value would hold in one thread only."""
    settings: Any = type(torch.compiler.config)
    read = settings.__getattr__

    def tagged(module: Any) -> str:
        # A program may have stored what it has read.
        return re.sub(r"\+dotwise\[.*?]", "", read(module, "cache_key_tag")) + tag()

    settings.cache_key_tag = property(tagged)


@_TAGGING.or_else(do_nothing)
def _tag_timings(tag: Callable[[], str], module: Any) -> None:
    """Add the tag to the name under which Inductor keeps an operator's timings."""
    lookup = module.PersistentCache.lookup

    def lookup_tagged(store: Any, choices: Any, op: str, *rest: Any, **options: Any) -> Any:
        return lookup(store, choices, op + tag(), *rest, **options)

    module.PersistentCache.lookup = lookup_tagged


def filter_tuned_choices(keep: Callable[[list[Any]], list[Any]]) -> None:
    """Show a function Inductor's kernels for each call, before any of them is compiled."""
    after_import("torch._inductor.select_algorithm", partial(_add_filter, keep))


@_NARROWING.or_else(do_nothing)
def _add_filter(keep: Callable[[list[Any]], list[Any]], module: Any) -> None:
    module.add_preprocessing_fn(keep)


@_NARROWING.or_else(lambda choice: "")
def operator_of_choice(choice: Any) -> str:
    """Return aten's name for a choice that calls one of PyTorch's operators, and else an empty string."""
    from torch._inductor.select_algorithm import ExternKernelCaller

    return choice.name if isinstance(choice, ExternKernelCaller) else ""


@_NARROWING.or_else(do_nothing)
def arguments_of_choice(choice: Any) -> tuple[tuple, dict[str, Any]] | None:
    """Return the arguments that the operator's kernel would get, in the sizes that are being compiled."""
    from torch._inductor.autotune_process import TensorMeta

    described: Any = TensorMeta.from_irnodes(choice.input_nodes)
    tensors = [torch.empty_strided(x.sizes, x.strides, dtype=x.dtype, device=x.device) for x in described]
    options, rest = dict(choice.kwargs), getattr(torch.ops.aten, choice.name).default._schema.arguments
    return (*tensors, *(options.pop(x.name) for x in rest[len(tensors) :] if not x.kwarg_only)), options
