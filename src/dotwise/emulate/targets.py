"""The targets that can be emulated."""

from dotwise.hardware import TARGETS, Target, is_target_name

MODELLED = {name: target for name, target in TARGETS.items() if target.modelled_unit}


def find_modelled(name: object) -> Target:
    accepted = f"use one of {', '.join(MODELLED)}"
    if not isinstance(name, str):
        raise TypeError(f"a target is a name, not {name!r}; {accepted}")
    if name in MODELLED:
        return MODELLED[name]
    if is_target_name(name):
        raise ValueError(
            f"cannot emulate {name}: the order in which its tensor cores add is unknown; {accepted}, "
            "or check against the bounds of dotwise.testing with no target"
        )
    raise ValueError(f"unknown target {name!r}; {accepted}")
