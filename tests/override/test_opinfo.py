"""PyTorch's own samples for these operators."""

import pytest
import torch

import dotwise
from dotwise.hardware import toolchain
from dotwise.numerics.bounds import U, relative_bound
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.gemm.aten import RANKS

pytest.importorskip("expecttest")


@pytest.mark.parametrize("name", RANKS)
def test_every_sample_is_within_the_bound_in_every_form(device, taken, name):
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.name == name]
    for info, sample in ((i, s) for i in infos for s in i.sample_inputs(str(device), torch.float32)):
        tensors, options = (sample.input, *sample.args), sample.kwargs
        if toolchain.interpreting() and name == "bmm" and sample.input.shape[1:] != (5, 10):
            continue  # The interpreter would take a minute over these outer products.
        exact = info.op(*(x.double() for x in tensors), **options)
        size = info.op(*(x.double().abs() for x in tensors), **{key: abs(x) for key, x in options.items()})
        k = tensors[-2].shape[-1] * (len(tensors[-2]) if name == "addbmm" else 1)
        with dotwise.enabled("fp16x3"):
            results = [
                info.op(*tensors, **options),
                info.op(*tensors, **options, out=sample.input.new_empty(0)),
            ]
            if info.inplace_variant and sample.input.shape == exact.shape:
                results.append(info.inplace_variant(sample.input.clone(), *sample.args, **options))
        for result in results:
            assert result.shape == exact.shape
            assert ((result - exact).abs() <= (relative_bound(FP16X3, k) + 3 * U) * size).all(), (
                sample.summary()
            )
    assert (name, "fp16x3") in taken
