"""The precision that holds for a Triton kernel that is launched now.

A mark is what `enabled` or `assign` leaves in a function while `torch.compile` traces it.

A choice is what one call of `enable` or `enabled` has asked for, and `choices.summary` is a string that
changes whenever the choices in force do. A region is the work inside one module that `assign` has named.
`history` remembers each forward pass's precision for its backward pass. `torch.compile` takes the result of a
`read_while_tracing` function as a constant.
"""

from dotwise.hardware.devices import Device, locate
from dotwise.numerics.schemes import LEVELS, is_float32, level_of
from dotwise.runtime import choices, history, regions
from dotwise.runtime.compat import dynamo, flags
from dotwise.runtime.settings import reduced_precision, torch_setting

KERNELS_OP = "kernels"
"""The name in `ops=` for the dots of Triton kernels."""


def named_precision(operator: str = KERNELS_OP) -> str | None:
    """Return the precision that `assign`, `enabled` or `enable` names for that operator's call, if any."""
    if assigned := regions.precision_in_force():
        return assigned
    # A kernel's own dots would be TF32, so in a backward pass a finer forward pass's precision holds.
    choice = choices.for_call(operator, setting=lambda: "tf32")
    return choice.precision if choice.covers(operator) else None


def current_level(device: Device = None) -> str:
    """Return the level to pass to `tl_dot`: dotwise's if a precision is named, and otherwise PyTorch's.

    A named scheme counts as "highest" if it is as accurate as float32, and as "high" if not.
    """
    return _read_level(device, choices.summary, regions.in_use)


def current_dot_precision(device: Device = None) -> str:
    """Return what to pass to `tl.dot` so that it follows PyTorch's setting: "ieee", "tf32" or "bf16x3".

    It is "ieee" wherever dotwise has been asked for float32's accuracy.
    """
    return _read_dot_precision(device, choices.summary, regions.in_use)


# torch.compile takes the results of these two as constants, and compiles again when an argument changes.
@dynamo.read_while_tracing
def _read_level(device: Device, *_: object) -> str:
    """Return the level of a precision that is named for kernels, or else that of PyTorch's setting."""
    setting, named = torch_setting(locate(device).type), _named_for_kernels()
    if named is not None:
        return named if named in LEVELS else "highest" if is_float32(named) else "high"
    # On a GPU, PyTorch's "medium" sets the same flag as its "high".
    return "medium" if setting == "tf32" and flags.was_set_to_medium() else level_of(setting).name


@dynamo.read_while_tracing
def _read_dot_precision(device: Device, *_: object) -> str:
    place = locate(device)
    is_reduced = torch_setting(place.type) == "tf32" and not is_float32(_named_for_kernels())
    return reduced_precision(place.target()) if is_reduced else "ieee"


def _named_for_kernels() -> str | None:
    """Return the precision that is named for kernels, or else for products, in eager or traced code."""
    if marks := dynamo.traced_marks():
        assigned = [choice for choice, is_assigned in marks if is_assigned]
        choice = assigned[-1] if assigned else marks[-1][0]
        return choice.precision if choice.covers(KERNELS_OP) or choice.covers("matmul") else None
    if not (choices.summary or regions.in_use or history.in_use):
        return None
    return named_precision() or named_precision("matmul")
