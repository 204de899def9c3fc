"""Autotuned kernels in Triton's interpreter, where there is no GPU to time them on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from traceback import walk_tb
from typing import Any
from unittest.mock import patch

from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError


def untimed_autotuning() -> AbstractContextManager[Any]:
    """Make an autotuned kernel run once, with the first configuration that pruning and `static_assert`
    leave."""
    return patch.multiple(Autotuner, _bench=_rank, run=_past_refusals(Autotuner.run))


def _refused(tuner: Autotuner) -> list[Any]:
    """Return the configurations that the present launch has tried in vain."""
    return vars(tuner).setdefault("dotwise_refused", [])


def _rank(tuner: Autotuner, *_: Any, config: Any, **__: Any) -> list[float]:
    """Return a configuration's rank in place of the three quantiles of its time."""
    return [float(config in _refused(tuner))] * 3


def _past_refusals(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Autotuner.run`, so that it tries the next configuration after a `static_assert` fails."""

    def retrying(tuner: Autotuner, *arguments: Any, **keywords: Any) -> Any:
        (refused := _refused(tuner)).clear()
        while True:
            known = set(tuner.cache)
            try:
                return run(tuner, *arguments, **keywords)
            except InterpreterError as error:
                chosen = set(tuner.cache) - known
                if not (chosen and _is_static_assert(error)) or tuner.best_config in refused:
                    raise
                refused.append(tuner.cache.pop(*chosen))

    return retrying


def _is_static_assert(error: BaseException) -> bool:
    while error.__cause__:
        error = error.__cause__
    return any("static_assert" in frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__))
