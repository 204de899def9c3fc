"""`dotwise calibrate`: check the kernels on a GPU, then fit and save its rates.

A trial is one call whose result is held against float64. The rates are the FLOP/s and bytes a second from
which routing estimates a call's time.
"""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from dotwise.cli.options import FAILED_CHECK, Parser, wrong_call
from dotwise.cli.progress import progress_bar

if TYPE_CHECKING:
    import torch


def parse(parser: Parser, arguments: list[str]) -> Namespace:
    parser.add_argument("device", nargs="?", default="cuda:0", help="which GPU, such as cuda:1")
    return parser.parse_args(arguments)


def main(given: Namespace) -> int:
    """Check and time the kernels on a GPU, and return the exit status."""
    from dotwise.hardware import calibration
    from dotwise.tools.calibrate import checking, fitting, saving, timing

    try:
        place, card, sms = _find(given.device)
    except ValueError as error:
        wrong_call(str(error))
    trials, verdicts, timings = checking.find_trials(place), [], []
    with progress_bar(len(trials) + len(timing.SHAPES)) as show:
        show("checking kernels", steps=0)
        for verdict in checking.check(trials):
            verdicts.append(verdict)
            show("checking kernels", steps=1)
        faults = list(dict.fromkeys(each.fault for each in verdicts if each.fault))
        if not faults:
            show("compiling products", steps=0)
            timing.compile_for(pair for shape in timing.SHAPES for pair in timing.operands(shape, place))
            for shape in timing.SHAPES:
                timings += [timing.time_product(*pair) for pair in timing.operands(shape, place)]
                show("timing products", steps=1)
    if faults:
        print(
            f"dotwise: no rates are saved, since kernels fail on {card}:",
            *faults,
            sep="\n  ",
            file=sys.stderr,
        )
        return FAILED_CHECK

    rates, kernels = fitting.fit(timings, sms), {name for each in verdicts for name in each.kernels}
    print(f"{card}: {len(kernels)} kernels are within their bounds against float64.")
    print(*(f"  {name}: {value:g}" for name, value in calibration.figures(rates).items()), sep="\n")
    try:
        saved = saving.save(card, rates)
    except OSError as error:
        wrong_call(
            f"cannot save to {calibration.folder()}: {error.strerror}; XDG_CACHE_HOME moves that folder"
        )
    if not saved.pays:
        print("Splitting does not pay on this card, so a level stays with PyTorch's kernel.")
    print(f"Programs that start from now on are routed by these rates. To drop them, delete {saved.path}")
    return 0


def _find(name: str) -> "tuple[torch.device, str, int]":
    """Return the device, its card's name and its number of SMs, or raise if it cannot be calibrated."""
    import torch

    from dotwise.hardware import devices, toolchain
    from dotwise.numerics.schemes import FP16X3

    place = devices.locate(name)
    if place.type != "cuda" or place.named or place.target() is None:
        raise ValueError(f"{name!r} is not a GPU of NVIDIA's or AMD's in this machine; only those have rates")
    device = torch.device("cuda", place.number or 0)
    card, gpu = torch.cuda.get_device_properties(device).name, devices.describe_gpu(device)
    if shortfall := toolchain.triton_shortfall():
        raise ValueError(shortfall)
    if toolchain.interpreting():
        raise ValueError(
            "Triton's interpreter is on, so no kernel would run on the GPU; unset TRITON_INTERPRET"
        )
    if not gpu.target.runs(FP16X3):
        raise ValueError(
            f"the {card} has no tensor cores for float16 pieces, so a level stays with PyTorch's kernel"
        )
    return device, card, gpu.sms
