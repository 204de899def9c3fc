"""Draw random calls, hold each to its bound, and time it beside PyTorch's on this GPU.

    python -m scripts.sweep products

It exits with 1 if a result is outside its bound, or a call is slower by both 5% and 10 microseconds.
`routes` times each product's route beside other plans, and exits with 1 if routes lose over 5% in the mean.
"""

import argparse
import random
import sys
from functools import partial

from scripts.sweep import attention, convolution, products, routes

SWEEPS = {
    "products": products.sweep,
    "attention": attention.sweep,
    "convolution": partial(convolution.sweep, "highest"),
    "convolution-high": partial(convolution.sweep, "high"),
    "routes": routes.sweep,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=SWEEPS)
    parser.add_argument("--count", type=int, default=200, help="how many calls to draw")
    parser.add_argument("--seed", type=int, default=2)
    given = parser.parse_args()
    sys.exit(not SWEEPS[given.name](random.Random(given.seed), given.count))
