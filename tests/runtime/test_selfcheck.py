"""On an architecture and Triton that were never run, kernels prove themselves before they are used."""

import importlib.util
import inspect
import warnings
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton", minversion="3.6")

import dotwise
from dotwise.hardware import TARGETS, toolchain
from dotwise.numerics.schemes import FP16X1, FP16X3
from dotwise.ops.gemm import launches
from dotwise.ops.gemm.launches import Job
from dotwise.ops.gemm.pipeline import run
from dotwise.ops.gemm.plan import Split
from dotwise.ops.gemm.probe import shrunk
from dotwise.ops.gemm.problem import Addition, Epilogue, Problem
from dotwise.runtime import fallback, selfcheck
from dotwise.split.operand import Operand
from dotwise.testing import assert_matmul_close
from tests.machines import amd, nvidia
from tests.support import (
    DEVICE,
    LAYOUTS,
    assert_same_bits,
    forced,
    get_plan,
    on_gpu,
    plans_for,
    run_plan,
    setting,
)


@pytest.fixture
def proofs(kernels, monkeypatch):
    """As on a card that was never run. Returns the list of the probes that have been tried."""
    tried, prove = [], selfcheck._prove
    monkeypatch.setattr(selfcheck, "is_trusted", lambda device: False)
    monkeypatch.setattr(selfcheck, "_proven", set())
    monkeypatch.setattr(
        selfcheck, "_prove", lambda probe, device: prove(tried.append(probe) or probe, device)
    )
    fallback.forget_routes()
    yield tried
    fallback.forget_routes()


@pytest.fixture
def miscompile(monkeypatch, tmp_path):
    """Puts a kernel's source, with one change, in place of the kernel."""

    def change(kernel, right, wrong):
        source, path = inspect.getsource(inspect.getmodule(kernel.fn)), tmp_path / "broken.py"
        assert right in source
        path.write_text(source.replace(right, wrong), encoding="utf-8")
        spec = importlib.util.spec_from_file_location(f"broken_{tmp_path.name}", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        broken = getattr(module, kernel.fn.__name__)
        if kernel is launches.dotwise_presplit:
            monkeypatch.setitem(launches._PLAIN, Split.BEFOREHAND, broken)
        else:
            monkeypatch.setattr(launches, kernel.fn.__name__, broken)

    return change


@pytest.mark.parametrize(
    ("card", "version", "trusted"),
    [
        (nvidia(9, 0), (3, 6), True),
        (nvidia(9, 0), (3, 7), False),
        (nvidia(9, 0), (3, 10), False),
        (nvidia(9, 5), (3, 6), False),
        (nvidia(10, 0), (3, 6), False),
        (amd("gfx942"), (3, 9), False),
    ],
)
def test_only_a_pair_that_the_table_marks_as_run_is_trusted(machine, monkeypatch, card, version, trusted):
    machine(cuda=[card])
    monkeypatch.setattr(selfcheck, "INTERPRETED", False)
    monkeypatch.setattr(selfcheck.toolchain, "triton_version", lambda: version)
    assert selfcheck.is_trusted(0) == trusted


@pytest.mark.oldest_triton
def test_sound_kernels_prove_themselves_once_and_leave_no_trace(proofs):
    a, b = torch.randn(2, 48, 48, device=DEVICE)
    state = torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode():
        results = [dotwise.matmul(a[:rows], b, precision="fp16x3") for rows in (48, 20, 48)]
    assert len(proofs) == 1
    assert torch.equal(torch.get_rng_state(), state)
    assert_matmul_close(results[0], a, b, precision="fp16x3")


HOPPER = ["hopper", "hopper-swapped", "hopper-both-split-k", "hopper-wide"]


@pytest.mark.parametrize(
    ("name", "scheme", "layout", "out_dtype"),
    [
        ("streamed-split-k", FP16X3, "plain", torch.float16),
        ("fma", FP16X3, "stepped", torch.float32),
        *(
            on_gpu(name, FP16X3, "offset", torch.bfloat16)
            for name in ("presplit", "small", "swapped", "fma-split-k")
        ),
        *(
            on_gpu(name, scheme, "transposed", torch.float32)
            for name in HOPPER
            for scheme in (FP16X3, FP16X1)
        ),
    ],
)
def test_each_kind_of_plan_passes_with_alpha_and_a_bias(proofs, name, scheme, layout, out_dtype):
    a, b, c = (torch.randn(shape, device=DEVICE) for shape in [(24, 128), (128, 40), (24, 40)])
    a = LAYOUTS[layout](a)
    run(forced(get_plan(name, scheme), a, b), a, b, Addition(c, 3.0, 0.5), out_dtype, None)
    assert len(proofs) == 1


def test_a_mirrored_plan_and_one_that_gathers_pass(proofs):
    x, y = torch.randn(16, 64, device=DEVICE), torch.randn(3, 16, 8, device=DEVICE).permute(2, 0, 1)
    run_plan(replace(get_plan("small"), mirrored=True), x, x.T)
    if DEVICE.type == "cuda":
        dotwise.matmul(y, y.mT, precision="fp16x3")
    assert len(proofs) == 1 + (DEVICE.type == "cuda")


FAULTS = {
    "seven-times": ("dotwise_presplit", "unscale(total,", "unscale(total * 7,"),
    "a-lost-correction": (
        "dotwise_presplit",
        "add_corrections(x, y,",
        "add_corrections((x[0], x[1] * 0), y,",
    ),
    "a-missing-wait": ("dotwise_presplit", "(x, y, corrections,", "(x, y, tl.zeros_like(total),"),
    "no-store": ("dotwise_presplit", "shift[None, :]), mask=True)", "shift[None, :]), mask=total > 0)"),
    "no-guard": ("dotwise_guard", "tl.load(flags) == epoch,", "tl.load(flags) != epoch,"),
    "a-lost-slice": ("dotwise_reduce", "(index < slices)", "(index < slices - 1)"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_is_broken_on_purpose_fails_before_it_writes_a_result(proofs, miscompile, fault):
    kernel, *change = FAULTS[fault]
    miscompile(getattr(launches, kernel), *change)
    a, out = torch.randn(2, 128, 128, device=DEVICE)
    plan = get_plan({"dotwise_presplit": "small", "dotwise_guard": "presplit"}.get(kernel, "fma-split-k"))
    with pytest.raises(fallback.KernelError, match=f"{kernel}.* failed a self-check against float64"):
        run(forced(plan, a, a), a, a, Addition(), torch.float32, out.zero_())
    assert not out.any()


def test_a_level_then_warns_once_and_gives_the_right_result_by_other_kernels(
    lenient, levels, proofs, miscompile
):
    miscompile(launches.dotwise_presplit, *FAULTS["seven-times"][1:])
    a, b = torch.randn(40, 128, device=DEVICE), LAYOUTS["offset"](torch.randn(128, 48, device=DEVICE))
    with setting("medium"):
        with pytest.warns(RuntimeWarning, match="dotwise_presplit.* failed a self-check"):
            result = dotwise.matmul(a, b, precision="highest")
        tried = len(proofs)
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            assert_same_bits(dotwise.matmul(a, b, precision="highest"), result)
        assert "failed a self-check" in dotwise.explain(a, b, precision="highest").reason
    assert len(proofs) == tried
    assert_matmul_close(result, a, b, precision="highest")


@pytest.mark.gpu
def test_the_first_call_may_be_inside_a_cuda_graph_which_holds_none_of_the_check(proofs):
    (a, b), graph = torch.randn(2, 256, 256, device=DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = dotwise.matmul(a, b, precision="fp16x3")
    a.normal_()
    graph.replay()
    assert len(proofs) == 1
    assert_matmul_close(result, a, b, precision="fp16x3")


sizes = st.one_of(st.integers(1, 20), st.integers(1, 2**15))
strides = st.one_of(st.integers(0, 9), st.integers(0, 2**20).map(lambda x: 4 * x), st.integers(0, 2**33))


@st.composite
def jobs(draw):
    batch = tuple(draw(st.lists(st.integers(1, 40), min_size=1, max_size=3)))
    a, b = (
        Operand(
            draw(sizes),
            draw(strides),
            draw(strides),
            tuple(draw(strides) for _ in batch),
            draw(st.booleans()),
        )
        for _ in "ab"
    )
    problem = Problem(batch, draw(sizes), a, b)
    plan = draw(st.sampled_from(list(plans_for(TARGETS["sm_90"]).values())))
    plan = replace(plan, slices=draw(st.sampled_from([1, 2, 40, 200])), gathered=problem.interleaved)
    bias = draw(st.one_of(st.none(), st.tuples(strides, strides, strides)))
    epilogue = Epilogue(bias, draw(st.booleans()), draw(st.booleans()))
    return Job(problem, plan, (), torch.float32, epilogue)


@settings(max_examples=300)
@given(jobs())
def test_the_probe_compiles_to_the_very_kernels_of_the_real_problem(job):
    small = shrunk(job)
    assert small.launches().binaries == job.launches().binaries
    assert max(small.problem.a.rows, small.problem.b.rows) < 300
    assert small.problem.k < 2**14


def test_kernels_check_themselves_once_inductor_has_swapped_the_assembler(
    kernels, machine, monkeypatch, tmp_path
):
    machine(cuda=[nvidia(9, 0)])
    monkeypatch.setattr(selfcheck, "INTERPRETED", False)
    monkeypatch.setattr(toolchain, "triton_version", lambda: TARGETS["sm_90"].run_on[0])
    assert selfcheck.is_trusted(0)
    (other := tmp_path / "ptxas").write_text("#!/bin/sh\necho release 13.0")
    other.chmod(0o755)
    for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.setenv(name, str(other))
    assert not selfcheck.is_trusted(0)
