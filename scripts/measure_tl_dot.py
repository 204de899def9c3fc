"""Print the speed and error of `tl_dot`'s precisions in a tuned matmul kernel, for docs/kernels.md.

python scripts/measure_tl_dot.py [PRECISION...]
"""

import sys
from functools import partial

import torch
from torch import Tensor

from dotwise.hardware import devices
from dotwise.numerics.schemes import DOT_PRECISIONS
from dotwise.ops.base import Contender
from dotwise.ops.gemm import cases, contenders, triton_peer
from dotwise.ops.gemm.call import Product
from dotwise.tools.bench import measure

SHAPE = "4096x4096x4096"


def main() -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    target = devices.describe_gpu(device).target

    tuned: dict[str, partial[Tensor]] = {}

    def wrapped(precision: str, a: Tensor, b: Tensor) -> contenders.Run:
        tuned[precision] = triton_peer.tuned(a[None], b[None], precision, target.descriptors, wrapped=True)
        return tuned[precision]

    def bare(precision: str, a: Tensor, b: Tensor) -> contenders.Run:
        """Run a bare `tl.dot` with the tile that was just chosen for `tl_dot`."""
        return partial(tuned[precision], wrapped=False)

    field = [each for each in contenders.contenders(device) if each.name.startswith("PyTorch")]
    for precision in sys.argv[1:] or DOT_PRECISIONS:
        field.append(Contender(f"tl_dot {precision}", partial(wrapped, precision)))
        if precision in target.precisions:
            field.append(Contender(f"tl.dot {precision}", partial(bare, precision)))
    for case in cases.synthetic(SHAPE):
        for each in measure.measure(case, Product, field, device, lambda: None).figures:
            print(f"{case.name}, {each.name}: {each.tflops:.0f} TFLOP/s, error {each.error:.1e}", flush=True)


if __name__ == "__main__":
    main()
