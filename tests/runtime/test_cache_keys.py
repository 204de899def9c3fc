"""A program finds in Triton's cache what another has compiled, whatever kernels each used first."""

from importlib import import_module

import pytest

pytest.importorskip("triton", minversion="3.6")

import tests.compiler
from dotwise.runtime.launch import hash_from_below

KERNELS = {
    "gemm.kernels.guard": "dotwise_guard",
    "gemm.kernels.presplit_specialised": "dotwise_presplit_specialised",
    "gemm.kernels.streamed_specialised": "dotwise_streamed_specialised",
    "conv.kernels.hopper": "dotwise_conv_images_specialised",
    "attention.kernels.redo": "dotwise_attention_redo_keys",
    "attention.kernels.hopper.kernels": "dotwise_attention_keys_specialised",
}


def keys(modules):
    return {x: hash_from_below(getattr(import_module(f"dotwise.ops.{x}"), KERNELS[x])) for x in modules}


@pytest.mark.compiles
def test_a_kernels_key_does_not_depend_on_those_before_it():
    with tests.compiler.start() as first, tests.compiler.start() as second:
        jobs = first.submit(keys, list(KERNELS)), second.submit(keys, list(KERNELS)[::-1])
        assert jobs[0].result() == jobs[1].result()
