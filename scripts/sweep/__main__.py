"""Draw random calls, hold each to its bound, and time it beside PyTorch's on this GPU.

    python -m scripts.sweep products

It exits with 1 if a result is outside its bound, or a call is slower by both 5% and 10 microseconds.
`routes` times each product's route beside other plans, and exits with 1 if routes lose over 5% in the mean.
"""

import argparse
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context

import torch

from scripts.sweep import attention, convolution, products, recurrent, routes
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=[*SWEEPS, "routes"])
    parser.add_argument("--count", type=int, default=200, help="how many calls to draw")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--workers", type=int, default=8, help="how many processes check the calls")
    parser.add_argument("--routed", action="store_true", help="time only the calls that dotwise takes")
    given = parser.parse_args()
    draw = random.Random(given.seed)
    if given.name == "routes":
        sys.exit(not routes.sweep(draw, given.count))
    sys.exit(not run(given.name, draw, given.count, given.workers, given.routed))
