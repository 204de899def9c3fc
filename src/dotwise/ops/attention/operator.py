"""The record that tells the drop-in and the tools how to take, count and try attention.

`TAKEN` holds the aten operators that our kernels may run, and `COUNTED` those that the report only counts.
`WHOLE` takes `scaled_dot_product_attention` itself, and `WATCHED` shows our own operators to the report.
"""

from dotwise.ops.attention import aten
from dotwise.ops.attention.cases import BENCHMARK, trials
from dotwise.ops.attention.pipeline import common_launches
from dotwise.ops.attention.whole import WHOLE
from dotwise.ops.base import Operator

OPERATOR = Operator(
    "attention",
    taken=aten.TAKEN,
    counted=aten.COUNTED,
    composites={"scaled_dot_product_attention": WHOLE},
    watched=aten.WATCHED,
    benchmark=BENCHMARK,
    trials=trials,
    common_launches=common_launches,
)
