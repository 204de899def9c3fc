"""A program finds in Triton's cache what another has compiled, whatever kernels each used first."""

from importlib import import_module

import pytest

pytest.importorskip("triton", minversion="3.6")

import tests.compiler
from dotwise.language.keys import hash_from_below

KERNELS = {
    "gemm.kernels.guard": "dotwise_guard",
    "gemm.kernels.presplit_specialised": "dotwise_presplit_specialised",
    "gemm.kernels.streamed_specialised": "dotwise_streamed_specialised",
    "conv.kernels.hopper": "dotwise_conv_images_specialised",
    "attention.kernels.redo": "dotwise_attention_redo_keys",
    "attention.kernels.hopper.kernels": "dotwise_attention_keys_specialised",
}


LOWERING = "dotwise.language.lowering"


def key(module):
    if module == LOWERING:
        # As the compiler does when it meets `tl_dot`.
        return import_module(module).lower.cache_key
    return hash_from_below(getattr(import_module(f"dotwise.ops.{module}"), KERNELS[module]))


def keys(modules):
    return {each: key(each) for each in modules}


@pytest.mark.compiles
@pytest.mark.oldest_triton
def test_a_kernels_key_does_not_depend_on_those_before_it():
    with tests.compiler.start() as first, tests.compiler.start() as second:
        order = [LOWERING, *KERNELS]
        jobs = first.submit(keys, order), second.submit(keys, order[::-1])
        assert jobs[0].result() == jobs[1].result()
