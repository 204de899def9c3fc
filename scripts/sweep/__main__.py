"""Draw random calls, hold each to its bound, and time it beside PyTorch's on this GPU.

    python -m scripts.sweep products

It exits with 1 if a result is outside its bound, or a call is slower by both 5% and 10 microseconds.
`routes` times each product's route beside other plans, and exits with 1 if routes lose over 5% in the mean.
"""

import argparse
import random
import sys

from scripts.sweep import routes
from scripts.sweep.running import SWEEPS, run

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
