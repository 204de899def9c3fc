"""The targets that can be emulated."""

from dotwise.hardware import TARGETS, Target, find_target, is_target_name

MODELLED_TARGETS = {name: target for name, target in TARGETS.items() if target.modelled_unit}
"""The targets whose sums are known to the last bit."""


def find_named(name: object) -> Target:
    """Return the target of that name, whether or not its bits are known."""
    if isinstance(name, str) and is_target_name(name):
        return MODELLED_TARGETS.get(name) or find_target(name)
    accepted = f"use one of {', '.join(TARGETS)}"
    if isinstance(name, str):
        raise ValueError(f"unknown target {name!r}; {accepted}")
    raise TypeError(f"a target is a name, not {name!r}; {accepted}")


def find_modelled(name: object) -> Target:
    """Return the target of that name, or raise ValueError if its bits are not known."""
    if (target := find_named(name)).name in MODELLED_TARGETS:
        return target
    raise ValueError(
        f"cannot emulate {name}: the order in which its tensor cores add is unknown; use one of "
        f"{', '.join(MODELLED_TARGETS)}, or check against the bounds of dotwise.testing"
    )
