"""The speed and error of each of `tl_dot`'s precisions in a tuned matmul kernel, for docs/kernels.md."""

from functools import partial

import torch
from rich.console import Console
from torch import Tensor

from dotwise import devices
from dotwise.bench import cases, contenders, measure, report, triton_peer
from dotwise.schemes import DOT_SCHEMES

SHAPE = "4096x4096x4096"


def main() -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    target = devices.describe_gpu(device).target

    def tuned(precision: str, wrapped: bool, a: Tensor, b: Tensor) -> contenders.Run:
        return triton_peer.tuned(a[None], b[None], precision, target.descriptors, wrapped)

    field = [each for each in contenders.contenders(device) if not each.name.startswith("Triton")]
    for precision in DOT_SCHEMES:
        field.append(contenders.Contender(f"tl_dot {precision}", partial(tuned, precision, True)))
        if precision in target.precisions:
            field.append(contenders.Contender(f"tl.dot {precision}", partial(tuned, precision, False)))
    results = [measure.measure(case, field, device, lambda: None) for case in cases.synthetic(SHAPE)]
    report.print_table(report.make_report(device, results), Console())


if __name__ == "__main__":
    main()
