"""Turn names and patterns into the precision of each module.

A precision's grade is lower the more accurate it is.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from torch import nn

from dotwise.numerics.schemes import grade_of, lookup
from dotwise.override.reach import check_reachable

_OFFERED = 4
"""The most names that an error suggests."""


class Choice(NamedTuple):
    """The precision that one module gets."""

    module: nn.Module
    precision: str
    named: bool
    """Whether the module was named. Otherwise it inherits from a module around it."""
    shared: bool
    """Whether the module's parents pass different precisions on to it."""


def resolve(
    model: nn.Module, precisions: Mapping[str, str], has_its_own: Callable[[nn.Module], bool]
) -> list[Choice]:
    """Choose for each module that is named or lies in a named one.

    A module that `has_its_own` inherits nothing.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern, precision in precisions.items():
        if not isinstance(pattern, str):
            raise TypeError(f"a module's name must be a str, as named_modules() gives it, not {pattern!r}")
        lookup(precision)
    # Where two match, the one that spells out more of the name wins, and then the later one.
    ranked = sorted(precisions, key=lambda each: (each in modules, len(each.replace("*", ""))))
    named = {name: precisions[each] for each in ranked for name in _matches(each, modules)}

    found: dict[str, str | None] = {}
    for name, module in modules.items():
        found[name] = named.get(name) or (None if has_its_own(module) else found.get(_parent(name)))
    by_module = defaultdict[nn.Module, list[str]](list)
    for name, module in modules.items():
        by_module[module].append(name)
    chosen = list(filter(None, (_choose(module, names, named, found) for module, names in by_module.items())))
    # A module that is named keeps that precision under its other names, and so does all that it holds.
    own = {each.module for each in chosen if each.named}
    for name, module in modules.items():
        if name not in named and (module in own or found.get(_parent(name)) is None):
            found[name] = None
    check_reachable(modules, found, {x.module: x.precision for x in chosen if not x.shared})
    return chosen


def _choose(
    module: nn.Module, names: list[str], named: Mapping[str, str], found: Mapping[str, str | None]
) -> Choice | None:
    """Choose a module's precision from all of its names. A named precision wins over an inherited one."""
    if given := [named[each] for each in names if each in named]:
        return Choice(module, given[-1], named=True, shared=False)
    inherited = list(dict.fromkeys(found[each] for each in names))
    # With no hooks it runs as its caller does, which is right too for a caller that has no precision.
    if None in inherited:
        return None
    return Choice(module, min(filter(None, inherited), key=grade_of), named=False, shared=len(inherited) > 1)


def _matches(pattern: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """Return the outermost matches, so that "blocks.*" does not outrank "blocks.0" inside that block."""
    if pattern in modules:
        return [pattern]
    shape = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    found, covered = [], set[str]()
    for name in modules if "*" in pattern else ():
        if name and _parent(name) in covered:
            covered.add(name)
        elif shape.fullmatch(name):
            covered.add(name)
            found.append(name)
    if not found:
        raise ValueError(_no_match(pattern, modules))
    return found


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _no_match(pattern: str, modules: Mapping[str, nn.Module]) -> str:
    """Return the message for a pattern that matches nothing, with the nearest names."""
    near = [name for name in modules if name.endswith(f".{pattern}")] or get_close_matches(
        pattern, modules, _OFFERED, 0.5
    )
    offered = ", ".join(map(repr, (near or [name for name in modules if "." not in name])[:_OFFERED]))
    advice = f"did you mean {offered}?" if near else f"its names are those of named_modules(), as {offered}"
    return f"no module of this {type(modules['']).__name__} matches {pattern!r}; {advice}"
