"""`enable` and `disable`: the state that is in force, and the hooks that it needs.

A choice is what one call of `enable`, `enabled` or `disable` has asked for. A scope holds the choice of the
process, or of one block. A watcher, such as the report, is shown each call that the drop-in sees. A slot is
one operator's kernel for one dispatch key.

A composite operator, such as `linear`, is one that PyTorch writes in terms of others. A region is the work
inside one assigned module. `history` remembers each autograd node's precision for the backward pass. A
block's `older` threads were already running when it was entered, and it does not hold for them. `keep_apart`
adds the drop-in's state to the keys of Inductor's caches.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch

from dotwise.hardware import devices, toolchain
from dotwise.numerics.schemes import SCHEMES, lookup
from dotwise.ops.base import Operator
from dotwise.ops.names import OTHER_OPERATORS, check_names
from dotwise.ops.registry import OPERATORS
from dotwise.override import autotune, caches, checkpoints, hooks, kernels, slots
from dotwise.override.kernels import flex
from dotwise.runtime import choices, compiling_ahead, history, regions
from dotwise.runtime.choices import OFF, Choice, Scope
from dotwise.runtime.compat import cuda, dispatcher, nodes

_regions = defaultdict[str, WeakSet[regions.Region]](WeakSet)
"""The regions of assigned modules by their precision. They need the hooks even while the drop-in is off."""
_installed: dict[tuple[str, str, hooks.Part], list[slots.Slot]] = {}
"""The hooks by operator, dispatch key and part. They may outlast their use, and then only hand calls back."""
_waiting_for_cuda = False
_lock = threading.RLock()


class _Thread(threading.local):
    multithreading: bool | None = None
    """Autograd's setting from before this thread's outermost block."""


_thread = _Thread()


def enable(precision: str | None = None, *, ops: Iterable[str] | None = None) -> None:
    """Route float32 products, attention, convolutions, RNNs and solvers through dotwise, in every thread.

    Args:
        precision: A level or a scheme, as for `matmul`. None follows PyTorch's setting at each call. A
            scheme takes every float32 product, on the CPU too.
        ops: The operators to take, from "matmul", "attention", "convolution", "linalg" and "recurrent".
            Under "highest", "kernels" keeps the dots of other libraries' Triton kernels out of TF32. None is
            all.
    """
    _change(choose(precision, ops))


def disable() -> None:
    """Give PyTorch its own kernels back."""
    _change(OFF)


def choose(precision: str | None, ops: Iterable[str] | None) -> Choice:
    """Check the arguments of `enable` or `enabled`."""
    if precision is not None:
        lookup(precision)
    return Choice(on=True, precision=precision, ops=check_names(ops))


def watch(watcher: hooks.Watcher | None) -> hooks.Watcher | None:
    """Show it every operator's calls where the drop-in is on, on any device. Returns the one before."""
    before, hooks.state.watcher = hooks.state.watcher, watcher
    _apply()
    return before


def intercept(interceptor: hooks.Interceptor | None) -> hooks.Interceptor | None:
    """Hand it every call of a composite operator, on any device. Returns the one before."""
    before, hooks.state.interceptor = hooks.state.interceptor, interceptor
    _apply()
    return before


def claim(changed: Iterable[regions.Region]) -> None:
    """Serve those of these regions that are active, and no longer the others."""
    with _lock:
        regions.changes += 1
        for each in changed:
            (_regions[each.precision].add if each.active else _regions[each.precision].discard)(each)
    _apply()


def _assigned_precisions() -> set[str]:
    with _lock:
        return {precision for precision, served in _regions.items() if served}


def push(scopes: list[Scope]) -> None:
    """Enter these blocks in this thread."""
    try:
        with _lock:
            for each in scopes:
                each.enter()
            choices.publish((*choices.scopes, *scopes))
        _keep_backward_in_this_thread()
        _apply()
    except BaseException:
        pop(scopes)
        raise


def pop(scopes: list[Scope]) -> None:
    """Leave these blocks, which need not be the innermost."""
    kernels.remember_block()
    with _lock:
        choices.publish(tuple(each for each in choices.scopes if each not in scopes))
    _keep_backward_in_this_thread()
    _apply()


def from_here_on(scope: Scope) -> list[Scope]:
    """Return that block, and those that its thread has entered since."""
    scopes = choices.scopes
    return [each for each in scopes[scopes.index(scope) :] if each.owner == scope.owner]


def _visit(choice: Choice, function: Callable[[], Any]) -> Any:
    """Call a function inside a block with that choice."""
    push(scopes := [Scope(choice)])
    try:
        return function()
    finally:
        pop(scopes)


def _change(choice: Choice) -> None:
    """Set the choice of this thread's innermost block, or else that of the process."""
    with _lock:
        (choices.own_block() or choices.scopes[0]).change(choice)
        choices.publish(choices.scopes)
    _apply()


def _keep_backward_in_this_thread() -> None:
    """Switch autograd's multithreading off in a worker's block, which autograd's threads would not see."""
    block = choices.own_block()
    if block is None and _thread.multithreading is not None:
        torch.autograd.set_multithreading_enabled(_thread.multithreading)
        _thread.multithreading = None
    elif block and block.older is not None and _thread.multithreading is None and not nodes.running_node():
        _thread.multithreading = torch.autograd.is_multithreading_enabled()
        torch.autograd.set_multithreading_enabled(False)


def _apply() -> None:
    """Bring all hooks in line with the open blocks and the assignments. Those for CUDA wait for its start."""
    global _waiting_for_cuda
    assigned = _assigned_precisions()
    needed = assigned or any(each.choice.on for each in choices.scopes)
    # To look at a GPU now would fix CUDA_VISIBLE_DEVICES and break fork, and no tensor is on one yet.
    if needed and not (_waiting_for_cuda or torch.cuda.is_initialized()):
        _waiting_for_cuda = True
        cuda.when_cuda_starts(_install)
    _install()
    flex.follow(choices.common().choice)
    kernels.prepare(
        [*(each.choice for each in choices.scopes), *(Choice(on=True, precision=x) for x in assigned)]
    )


def _install() -> None:
    """Add the dispatcher's hooks that are needed now, and remove the others where that is safe."""
    with _lock:
        assigned = _assigned_precisions()
        regions.in_use, watched = bool(assigned), hooks.state.watcher is not None
        hooks.state.update()
        for operator in OPERATORS:
            asked = (each.choice for each in choices.scopes)
            precisions = {x.precision for x in asked if x.covers(operator.name) or (x.on and watched)}
            precisions |= assigned
            _install_for(operator, {key for each in precisions for key in _keys(each)})
        watcher = hooks.state.watcher
        others = watcher.others if watcher else Operator(OTHER_OPERATORS)
        _install_for(others, _keys(None) if watcher and others.counted else set())


def _install_for(operator: Operator, keys: set[str]) -> None:
    """Give one operator its hooks for these dispatch keys, and for no others."""
    watching: tuple[hooks.Part, ...] = ("counted", "watched") if hooks.state.watcher else ()
    parts: tuple[hooks.Part, ...] = ("taken", "composites", *watching)
    wanted = {(operator.name, key, part) for key in keys for part in parts}
    wanted |= {(operator.name, key, parts[1]) for key in ("CPU", "CUDA", "Meta") if hooks.state.interceptor}
    present = {each for each in _installed if each[0] == operator.name}
    compiling_ahead.expect(operator.name, operator.common_launches if "CUDA" in keys else None)
    for each in wanted - present:
        caches.keep_apart()
        autotune.narrow()
        checkpoints.follow(_visit)
        _add(each, hooks.make_slots(operator, *each[1:]))
    removed = [each for each in present - wanted if _remove(each)]
    for name in operator.composites if removed or wanted - present else ():
        dispatcher.forget_dispatch(dispatcher.overload(name))


def _add(place: tuple[str, str, hooks.Part], new: list[slots.Slot]) -> None:
    """Install all of these hooks, or after an interrupt none."""
    try:
        for each in new:
            each.install()
        _installed[place] = new
    except BaseException:
        _take_out(place, new)
        raise


def _take_out(place: tuple[str, str, hooks.Part], old: list[slots.Slot]) -> bool:
    if removed := all(each.remove() for each in reversed(old)):
        _installed.pop(place, None)
    return removed


def _remove(place: tuple[str, str, hooks.Part]) -> bool:
    """Remove those hooks if that is safe, and return whether it was."""
    # A graph that was built at a named precision may yet run backward, where PyTorch's flags allow TF32.
    if history.in_use and place[1:] == ("CUDA", "taken") and cuda.has_started():
        return False
    if not (slots.others_are_idle() and all(each.is_on_top() for each in _installed[place])):
        return False
    old = _installed[place]
    try:
        return _take_out(place, old)
    except BaseException:
        # After an interrupt, a part of them must not pass for the whole.
        _take_out(place, old)
        raise


def _keys(precision: str | None) -> set[str]:
    """Return the dispatch keys that need hooks at that precision."""
    if precision in SCHEMES or hooks.state.watcher is not None:
        return {"CPU", "CUDA"} if torch.backends.cuda.is_built() else {"CPU"}
    if not cuda.has_started():
        return set()
    # A level that is named must hold on any GPU, with or without Triton, if PyTorch is set too coarse for it.
    if precision is not None:
        return {"CUDA"}
    cards = [devices.describe_gpu(torch.device("cuda", each)) for each in range(torch.cuda.device_count())]
    return (
        {"CUDA"} if any(card.target.rates for card in cards) and not toolchain.triton_shortfall() else set()
    )
