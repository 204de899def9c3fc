"""The record that tells the drop-in and the tools how to take, count and try factorisations and solves.

`TAKEN` holds the aten operators that our kernels may run, `COUNTED` those that the report only counts, and
`CALLERS` those whose own kernels call a taken one.
"""

from dotwise.ops.base import Operator
from dotwise.ops.linalg.aten import CALLERS, TAKEN
from dotwise.ops.linalg.cases import BENCHMARK, trials
from dotwise.ops.linalg.unreached import COUNTED

OPERATOR = Operator(
    "linalg",
    taken=TAKEN,
    counted=COUNTED,
    callers=(*CALLERS, "linalg_pinv.atol_rtol_tensor"),
    # On "meta" tensors their kernels call nothing, so a prediction runs these functions in their place.
    on_meta=CALLERS,
    benchmark=BENCHMARK,
    trials=trials,
    # PyTorch's factorisations have float32's accuracy whatever its flags say.
    setting=lambda *_: "ieee",
)
