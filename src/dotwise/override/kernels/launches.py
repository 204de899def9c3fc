"""The hooks in Triton by which each launch picks a kernel or its twin.

A twin is compiled from the same source, with its TF32 dots raised to float32's accuracy.

A kernel is coarse if it has such a dot. `is_asked` tells whether float32's accuracy is asked for now.
`ALWAYS_RAISE_MARK` in a kernel's source asks for it always, and `FLEX_ATTENTION_MARK` tells FlexAttention's
kernels.
"""

from collections.abc import Callable
from typing import Any

from triton.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner

from dotwise.override.kernels import ALWAYS_RAISE_MARK, FLEX_ATTENTION_MARK, is_asked
from dotwise.override.kernels.twins import compile_twin, may_be_coarse
from dotwise.runtime.compat.inductor_launches import launch_through_triton
from dotwise.runtime.imports import after_import

observers: list[Callable[[Any], None]] = []
"""Each of these is shown the kernel or the twin at every launch of a kernel that may be coarse."""


def install() -> None:
    """Hook Triton's compiler, launches and autotuner, so that a launch can take a kernel's twin."""
    # Importing `tl_dot` fixes whether it is interpreted, which the program may have yet to say.
    after_import("dotwise.language.raising", lambda raising: raising.start_raising(is_asked))
    _hook_launches()
    _keep_tunings_apart()
    launch_through_triton(lambda source: is_asked(source) or bool(observers), may_be_coarse)


class _Launcher:
    """A stand-in for a coarse kernel's launcher, which launches its twin when that is asked for."""

    def __init__(self, kernel: Any, launch: Any) -> None:
        self._kernel, self._launch, self._twin = kernel, launch, None
        source = kernel.src.fn.src if hasattr(kernel.src, "fn") else ""
        self._words = " ".join(word for word in (ALWAYS_RAISE_MARK, FLEX_ATTENTION_MARK) if word in source)

    def __call__(self, x: int, y: int, z: int, stream: int, function: int, packed: Any, *rest: Any) -> Any:
        kernel, launch = self._kernel, self._launch
        if is_asked(self._words):
            kernel = self._twin = self._twin or compile_twin(kernel)
            launch, function, packed = kernel.run, kernel.function, kernel.packed_metadata
        for observer in observers:
            observer(kernel)
        return launch(x, y, z, stream, function, packed, *rest)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_launch"), name)


def _hook_launches() -> None:
    """Hook the property that every way of launching a compiled kernel reads."""
    plain = CompiledKernel.run.fget

    def run(kernel: Any) -> Any:
        launch, known = plain(kernel), vars(kernel).get("dotwise_launcher")
        if known is None or known[0] is not launch:
            known = launch, _Launcher(kernel, launch) if may_be_coarse(kernel) else launch
            kernel.dotwise_launcher = known
        return known[1]

    CompiledKernel.run = property(run)


class _RaisedKey(tuple):
    """An autotuner's key, which names another file in the cache on disk."""

    def __str__(self) -> str:
        return f"{tuple(self)} {ALWAYS_RAISE_MARK}"


def _keep_tunings_apart() -> None:
    """Let autotuners keep two sets of choices, since the fastest tile for TF32 is seldom that of a twin."""
    check_disk_cache = Autotuner.check_disk_cache

    def read(tuner: Any) -> Any:
        fields = vars(tuner)
        if not (is_asked() and isinstance(fields["cache"], dict)):
            return fields["cache"]
        if "dotwise_cache" not in fields:
            fields["dotwise_cache"] = {} if _has_coarse_kernels(tuner) else dict(fields["cache"])
        return fields["dotwise_cache"]

    def write(tuner: Any, cache: Any) -> None:
        vars(tuner).update(cache=cache)
        vars(tuner).pop("dotwise_cache", None)

    def check_either_cache(tuner: Any, key: tuple, *rest: Any) -> Any:
        return check_disk_cache(tuner, _RaisedKey(key) if is_asked() else key, *rest)

    Autotuner.cache, Autotuner.check_disk_cache = property(read, write), check_either_cache


def _has_coarse_kernels(function: Any) -> bool:
    """Return whether a Triton function, or the one inside an autotuner, has compiled a coarse dot."""
    if not hasattr(function, "device_caches"):
        return hasattr(function, "fn") and _has_coarse_kernels(function.fn)
    return any(
        may_be_coarse(each) for kernels, *_ in function.device_caches.values() for each in kernels.values()
    )
