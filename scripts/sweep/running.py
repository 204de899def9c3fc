"""Run one sweep. Its workers must import `check`, which they cannot do from a package's `__main__`."""

import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context

import torch

from scripts.sweep import attention, convolution, products, recurrent
from scripts.sweep.tally import Sweep, Tally

SWEEPS: dict[str, Sweep] = {
    "products": products,
    "attention": attention,
    "convolution": convolution.AtLevel("highest"),
    "convolution-high": convolution.AtLevel("high"),
    "recurrent": recurrent,
}


def check(name: str, case: object) -> float:
    try:
        return SWEEPS[name].check(case)
    finally:
        torch.cuda.empty_cache()


def run(name: str, draw: random.Random, count: int, workers: int, only_routed: bool) -> bool:
    """Check the calls side by side, which compiles their kernels, and then time them one by one."""
    cases = list(islice(SWEEPS[name].cases(draw), count))
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        worst = max(pool.map(partial(check, name), cases))
    print(f"The worst element of {count} calls has {worst:.1%} of the error that its bound allows.")
    tally = Tally(only_routed)
    try:
        for case in cases:
            SWEEPS[name].time(case, tally)
    finally:
        print(tally)
    return worst <= 1 and not tally.slower
