"""The function `dotwise.tune`, and the checks of its arguments.

`Picks` gives modules the number of their choice, from 0 for the finest. A watcher is shown each call that the
drop-in sees, and `Costs` is the one that notes each module's estimated seconds at each choice.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import nn

from dotwise.numerics.bounds import relative_bound
from dotwise.numerics.schemes import LEVELS, lookup
from dotwise.override import hooks, switch
from dotwise.override.assignment import check_model, may_multiply
from dotwise.runtime.bypass import this_thread
from dotwise.tools.tune.costs import Costs
from dotwise.tools.tune.runs import Runs
from dotwise.tools.tune.search import Picks, Search
from dotwise.tools.tune.table import closing_sentences, modules_table, progress_bar, show

USUAL_K = 1024
"""The length of sum at which choices are ranked by their bounds."""
UNASSIGNED = "16 bits"
"""The coarsest choice under autocast and in a 16-bit model. Such a module is left out of the result."""


def tune(
    model: nn.Module,
    run: Callable[[], Any],
    *,
    tolerance: float,
    choices: Sequence[str] = ("high", "highest"),
) -> dict[str, str]:
    """Find the fastest precision for each module that keeps your results within a tolerance.

    Args:
        model: Its weights, buffers and gradients are put back after each run, as is the random state.
        run: Runs the model, and returns the tensors that you care about, alone or in lists and dicts.
        tolerance: How far each of them may be from what the finest choice gives, in norm and relative to it.
        choices: Levels or schemes, in any order. On a CPU only schemes differ.

    Returns:
        A dict for `assign`, with every module that multiplies, but for those that may stay in 16 bits.
        It has been run, and was within the tolerance.

    Each run starts with gradients at zero. The state is put back from a copy in the CPU's memory, also after
    an error or Ctrl-C. Compiled code runs uncompiled. Tune in one process, and give its result to the others.
    Above 12 modules, whole groups are measured in one run, and the table marks a group's mean by `~`.

    On a CPU, attention stays float32 under "tf32rn". "fp16x1" would hide what TF32 does to a sum of one term,
    which it keeps exact. It is an error if `run` returns no float tensor, multiplies nothing inside the
    model, or differs between two calls by more than the tolerance.
    """
    check_model(model)
    if not callable(run):
        raise TypeError(f"run must be a function with no arguments, not {type(run).__name__}")
    if not isinstance(tolerance, Real) or not float(tolerance) >= 0:
        error = ValueError if isinstance(tolerance, Real) else TypeError
        raise error(f"tolerance must be a number from 0 up, such as 1e-4, not {tolerance!r}")
    choices, watcher = _finest_first(choices), hooks.state.watcher
    undo: list[Callable[[], object]] = [partial(switch.watch, watcher)]
    try:
        found = _search(model, run, float(tolerance), choices, undo)
        _run_all(undo)
    except BaseException:
        # Ctrl-C may have cut a step short that was putting things back, so all of them run again.
        while True:
            with suppress(KeyboardInterrupt):
                _run_all(undo)
                break
        raise
    return found


def _run_all(steps: list[Callable[[], object]]) -> None:
    """Run the steps from the last to the first. One that fails stops no other."""
    with ExitStack() as stack:
        for each in steps:
            stack.callback(each)


def _search(
    model: nn.Module,
    run: Callable[[], Any],
    tolerance: float,
    choices: list[str],
    undo: list[Callable[[], object]],
) -> dict[str, str]:
    """Search and print the result. What puts a change back is added to `undo` first, and may run twice."""
    bar = progress_bar()
    task = bar.add_task("", total=None)
    runs = Runs(model, run, lambda: bar.advance(task))
    undo += [runs.put_back, partial(setattr, this_thread, "wants_torch", this_thread.wants_torch)]
    # Each assignment would be compiled anew.
    undo.append(partial(torch.compiler.set_stance("force_eager").__exit__, None, None, None))
    undo.append(bar.live.stop)
    with bar:
        costs = _first_runs(model, runs, choices, tolerance)
        narrow = costs.with_16_bits()
        seconds, choices = narrow or dict(costs.seconds), [*choices, *[UNASSIGNED] * bool(narrow)]

        def settled(picks: Picks) -> Picks:
            """Leave the parents of each unassigned module unassigned too, or it would inherit from them."""
            left = {name: pick for name, pick in picks.items() if choices[pick] == UNASSIGNED}
            return picks | {x: pick for name, pick in left.items() for x in _parents(name) if x in seconds}

        def named(picks: Picks) -> dict[str, str]:
            picks = settled(picks)
            chosen = {name: choices[picks.get(name, 0)] for name in seconds}
            return {name: choice for name, choice in chosen.items() if choice != UNASSIGNED}

        search = Search(seconds, tolerance, lambda picks: runs.distance(named(picks)))
        bar.update(task, total=runs.count + search.most_runs)
        picks = search.best() if tolerance else {}
        bar.update(task, total=runs.count)
    if len(choices) > 1 and not search.most_runs:
        hint = "; on a CPU, use schemes such as choices=('tf32rn', 'fp16x3')" * (choices[-1] in LEVELS)
        warnings.warn(f"no module would be faster here than at {choices[0]!r}{hint}", stacklevel=3)
    show(
        modules_table(seconds, choices, search, settled(picks)),
        closing_sentences(search, picks, choices, tolerance, runs.count),
    )
    return named(picks)


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts))]


def _finest_first(choices: Sequence[str]) -> list[str]:
    """Check the choices, and sort them by their error bounds."""
    if isinstance(choices, str) or not isinstance(choices, Sequence | set) or not choices:
        raise ValueError(f"choices must be some precisions, as in ('high', 'highest'), not {choices!r}")

    def bound(name: str) -> float:
        precision = lookup(name)
        return relative_bound(precision.promised_scheme, USUAL_K)

    return sorted(dict.fromkeys(choices), key=bound)


def _first_runs(model: nn.Module, runs: Runs, choices: list[str], tolerance: float) -> Costs:
    """Find the modules that multiply, and their times. Then see that the finest choice repeats itself."""
    modules = {name: each for name, each in model.named_modules() if may_multiply(each)}
    before = switch.watch(costs := Costs(modules, choices))
    try:
        runs.finest = runs.results(dict.fromkeys(modules, choices[0]))
    finally:
        switch.watch(before)
    if not costs.seconds:
        raise ValueError(
            f"run() made no matrix product that dotwise takes in a call of this {type(model).__name__} "
            "or its modules"
        )
    if not any(x.isfinite().any() for x in runs.finest):
        raise ValueError(f"run() returned nothing but Inf and NaN, even at {choices[0]!r}")
    if (noise := runs.distance(dict.fromkeys(costs.seconds, choices[0]))) > tolerance:
        raise ValueError(
            f"run() differs between two calls by {noise:.1e}, more than the tolerance of {tolerance:g}; "
            "give it the same batch each time, and keep no state outside the model"
        )
    return costs
