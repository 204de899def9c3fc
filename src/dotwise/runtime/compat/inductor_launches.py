"""Make Inductor launch a kernel through Triton's `CompiledKernel.run`, which it would otherwise bypass.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from dotwise.runtime.compat.feature import Feature, do_nothing
from dotwise.runtime.imports import after_import

_RAISING = Feature("the Triton kernels inside torch.compile keep their TF32 dots")
_COPY, _UNKNOWN = "dotwise_copy", object()


def launch_through_triton(is_wanted: Callable[[str], bool], matters: Callable[[Any], bool]) -> None:
    """Launch a copy of each of Inductor's kernels that `matters`, while `is_wanted` says so of its source."""
    after_import("torch._inductor.runtime.triton_heuristics", partial(_hook, is_wanted, matters))


@_RAISING.or_else(do_nothing)
def _hook(is_wanted: Callable[[str], bool], matters: Callable[[Any], bool], module: Any) -> None:
    """Wrap Inductor's autotuner, so that each launch takes either the kernel or its copy."""
    tuners, static = module.CachingAutotuner, module.StaticTritonCompileResult
    run, can_statically_launch = tuners.run, static.can_statically_launch
    copies: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def run_either(tuner: Any, *arguments: Any, **options: Any) -> Any:
        if (copy := copies.get(tuner, _UNKNOWN)) is _UNKNOWN and not may_have_dots(tuner):
            copy = copies[tuner] = None
        if copy is None or not is_wanted(tuner.fn.src):
            return run(tuner, *arguments, **options)
        if copy is _UNKNOWN:
            copy = _compile_copy(tuner)
            is_needed = copy is not None and any(matters(each.kernel) for each in copy.compile_results)
            copy = copies[tuner] = copy if is_needed else None
        return run(copy or tuner, *arguments, **options)

    def may_have_dots(tuner: Any) -> bool:
        # A user's kernel may have its dots in the functions that it calls, and so may a template.
        has_callees = tuner.heuristic_type.name in ("USER_AUTOTUNE", "TEMPLATE")
        return not tuner.triton_interpret and (has_callees or "dot(" in tuner.fn.src)

    def unless_a_copy(kernel: Any, inductor_meta: dict[str, Any], *rest: Any) -> Any:
        return None if _COPY in inductor_meta else can_statically_launch(kernel, inductor_meta, *rest)

    tuners.run, static.can_statically_launch = run_either, staticmethod(unless_a_copy)


@_RAISING.or_else(do_nothing)
def _compile_copy(tuner: Any) -> Any:
    """Compile an autotuner's configurations again, into a copy that tunes for itself and saves no choice."""
    copy = object.__new__(type(tuner))
    vars(copy).update(vars(tuner))
    # A kernel that comes from a worker or from the cache has lost its Python function.
    if tuner.fn.fn is None:
        copy.fn = tuner._reload_kernel().fn
    copy.configs = [each.config for each in tuner.compile_results] or tuner.configs
    copy.inductor_meta = {**tuner.inductor_meta, _COPY: True}
    copy.compile_results, copy.launchers, copy.lock = [], [], threading.Lock()
    copy.save_cache_hook = copy._cached_launcher = None
    copy.precompile()
    return copy
