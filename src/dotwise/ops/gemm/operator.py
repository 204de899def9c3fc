"""The record that tells the drop-in and the tools how to take, count and try matrix products.

`TAKEN` holds the aten operators that our kernels may run, `COUNTED` those that the report only counts, and
`CALLERS` those whose own kernels call a taken one.
"""

from dotwise.ops.base import Benchmark, Operator
from dotwise.ops.gemm import assigned, aten, cases, grouped
from dotwise.ops.gemm.call import Product
from dotwise.ops.gemm.contenders import contenders
from dotwise.ops.gemm.pipeline import common_launches
from dotwise.ops.gemm.trials import trials

PRODUCTS = Benchmark(Product, cases.SUITES, contenders)
OPERATOR = Operator(
    "matmul",
    taken=aten.TAKEN | grouped.TAKEN,
    counted=aten.COUNTED,
    callers=aten.CALLERS,
    on_meta=grouped.ON_META,
    without_casts=assigned.WITHOUT_CASTS,
    benchmark=PRODUCTS,
    trials=trials,
    common_launches=common_launches,
)
