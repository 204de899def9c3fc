"""A level goes on when a kernel cannot be built or memory runs out. A scheme says so."""

import warnings
from dataclasses import replace

import pytest
import torch

import dotwise
from dotwise.hardware import TARGETS, Gpu
from dotwise.numerics.schemes import FP16X3, LEVELS
from dotwise.ops.gemm.problem import describe
from dotwise.ops.gemm.route import route_problem
from dotwise.override import switch
from dotwise.runtime import fallback
from dotwise.runtime.machine import Machine
from dotwise.runtime.shapes import Strided
from dotwise.testing import assert_matmul_close
from dotwise.tools.run.ledger import Ledger
from dotwise.tools.run.measuring import Measurer
from tests.support import assert_same_bits, setting


@pytest.fixture
def operands(levels):
    """With PyTorch too coarse, so that even this size takes the kernels."""
    with setting("medium"):
        yield torch.randn(40, 256, device=levels), torch.randn(256, 40, device=levels)


@pytest.fixture
def breaking(monkeypatch):
    """Makes the kernels whose names start so fail to build. Returns the list of attempts."""
    from dotwise.runtime.pipeline import Variant

    def start(*names):
        attempts, build = [], Variant.__init__

        def fail(pipeline, launches, device):
            for step in launches.steps:
                if step.name.startswith(names):
                    attempts.append(step.name)
                    with fallback.as_kernel_error(step.name):
                        raise OSError("no C compiler")
            build(pipeline, launches, device)

        monkeypatch.setattr(Variant, "__init__", fail)
        fallback.forget_routes()
        return attempts

    return start


def ours(caught):
    return [str(each.message) for each in caught if str(each.message).startswith("dotwise")]


def first_choice(a, b):
    from dotwise.ops.gemm.lookup import find_route

    return find_route(a, b, "highest").plan.product_kernel


def test_a_kernel_that_fails_is_barred_alone_with_one_warning_and_explain_tells_of_it(
    lenient, operands, breaking
):
    (a, b), name = operands, first_choice(*operands)
    attempts = breaking(name)
    with pytest.warns(RuntimeWarning, match=r"could not be built \(OSError: no C compiler\)") as caught:
        result = dotwise.matmul(a, b, precision="highest")
    assert_matmul_close(result, a, b, precision="highest")
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert_same_bits(dotwise.matmul(a, b, precision="highest"), result)
        assert_matmul_close(dotwise.matmul(a[:39], b, precision="highest"), a[:39], b, precision="highest")
    found = dotwise.explain(a, b, precision="highest")
    assert (len(ours(caught)), attempts, found.scheme) == (1, [name], "fp16x3")
    assert name in ours(caught)[0]
    assert f"{name} could not be built" in found.reason
    assert first_choice(a, b) != name


def test_where_none_builds_one_warning_names_them_and_the_level_still_holds(lenient, operands, breaking):
    attempts = breaking("dotwise")
    with pytest.warns(RuntimeWarning, match="no C compiler") as caught:
        assert_matmul_close(dotwise.matmul(*operands, precision="highest"), *operands, precision="highest")
    found = dotwise.explain(*operands, precision="highest")
    assert (len(ours(caught)), found.route, found.scheme) == (1, "reference", "ieee")
    assert len(attempts) == len(set(attempts)) > 1
    assert all(name in ours(caught)[0] for name in attempts)


def test_a_complex_product_is_routed_again_too(lenient, operands, breaking):
    a, b = (torch.complex(x, x.flip(0)) for x in operands)
    breaking("dotwise")
    with pytest.warns(RuntimeWarning, match="no C compiler"):
        result = dotwise.matmul(a, b, precision="highest")
    assert dotwise.explain(a, b, precision="highest").route == "reference"
    assert_same_bits(result.real, (a.cdouble() @ b.cdouble()).real.float())


def test_the_report_lists_the_route_that_ran(lenient, operands, breaking, monkeypatch, tmp_path):
    monkeypatch.setattr("dotwise.override.hooks.precision_for", lambda precision, *_: (precision, None))
    ledger = Ledger(tmp_path)
    breaking("dotwise_split", "dotwise_streamed")
    switch.watch(Measurer(ledger, check=True))
    try:
        with dotwise.enabled("highest"), pytest.warns(RuntimeWarning, match="no C compiler"):
            torch.mm(*operands)
    finally:
        switch.watch(None)
    ((kind, tally),) = ledger.rows.items()
    assert (kind.route, "no C compiler" in kind.why) == ("ieee", True)
    assert 0 < tally.share < 1


def test_a_scheme_with_no_kernel_left_raises_with_the_cause_every_time(lenient, operands, breaking):
    attempts = breaking("dotwise_split")
    for function in (dotwise.matmul, dotwise.matmul, dotwise.explain):
        with pytest.raises(RuntimeError, match=r"'fp16x3' has no kernel that works.*no C compiler"):
            function(*operands, precision="fp16x3")
    assert len(attempts) == 1
    assert_matmul_close(dotwise.matmul(*operands, precision="ieee"), *operands, precision="ieee")


def test_in_strict_mode_the_failure_is_raised_and_nothing_is_barred(operands, breaking):
    breaking(name := first_choice(*operands))
    with pytest.raises(fallback.KernelError, match="no C compiler"):
        dotwise.matmul(*operands, precision="highest")
    assert first_choice(*operands) == name


@pytest.mark.parametrize("place", ["ops.gemm.launches.Job._guard", "runtime.launch.Launch.grid"])
def test_a_bug_of_ours_is_raised_as_it_is(lenient, operands, monkeypatch, place):
    monkeypatch.setattr(f"dotwise.{place}", lambda *_: {}["typo"])
    with pytest.raises(KeyError, match="typo"):
        dotwise.matmul(*operands, precision="fp16x3")
    assert "built" not in dotwise.explain(*operands, precision="fp16x3").reason


def _errors_of_a_wrong_launch_and_of_a_wrong_kernel():
    from dotwise.hardware.toolchain import gpu_target
    from dotwise.runtime.launch import Constant
    from tests.ops.gemm.compiling import launch_of, plain_plan

    launch, found = launch_of(None, plain_plan("sm_80", "fma")), []
    for fixed in (launch.fixed[:-1], (*launch.fixed[:-1], Constant(3))):
        try:
            replace(launch, fixed=fixed).compile(gpu_target("sm_80"))
        except Exception as error:
            found.append((type(error).__name__, str(error)))
    return found


def test_only_an_error_from_tritons_compiler_counts_as_a_failed_build(compiler):
    ours, tritons = compiler(_errors_of_a_wrong_launch_and_of_a_wrong_kernel)
    assert (ours[0], tritons[0]) == ("ValueError", "KernelError")
    assert tritons[1].startswith("dotwise_fma[ieee, 64x64x16] could not be built (ValueError: ")
    assert "power of 2" in tritons[1]


@pytest.fixture
def short_of_memory(monkeypatch):
    """No pipeline gets scratch memory. Returns the list of those that asked for some."""
    from dotwise.runtime.pipeline import Pipeline

    asked, run = [], Pipeline.__call__

    def fail(pipeline, *arguments):
        if pipeline.variant.launches.scratch:
            asked.append(pipeline)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(pipeline, *arguments)

    monkeypatch.setattr(Pipeline, "__call__", fail)
    return asked


def test_out_of_memory_a_level_warns_once_and_tries_the_fast_route_again_next_time(
    lenient, operands, short_of_memory
):
    with pytest.warns(RuntimeWarning, match="ran out of GPU memory") as caught:
        results = [dotwise.matmul(*operands, precision="highest") for _ in range(2)]
    assert (len(ours(caught)), len(short_of_memory)) == (1, 2)
    assert_same_bits(results[1], dotwise.matmul(*operands, precision="ieee"))
    with pytest.raises(torch.OutOfMemoryError):
        dotwise.matmul(*operands, precision="fp16x3")


def test_in_strict_mode_that_raises_too(operands, short_of_memory):
    with pytest.raises(torch.OutOfMemoryError):
        dotwise.matmul(*operands, precision="highest")


def test_no_memory_to_load_a_kernel_into_is_no_fault_of_the_kernels():
    with (
        pytest.raises(torch.OutOfMemoryError, match="a kernel could not be loaded"),
        fallback.as_kernel_error("a kernel"),
    ):
        raise RuntimeError("Triton Error [CUDA]: out of memory")


H100 = Machine("cuda:0", Gpu(TARGETS["sm_90"], 132))
SQUARE, SKINNY = (
    describe(Strided((m, 4096), (4096, 1)), Strided((4096, n), (n, 1)))
    for m, n in ((4096,) * 2, (32768, 128))
)


def on_h100(problem, *failures, **changes):
    machine = H100._replace(failures=tuple(fallback.Failure(each, "broke") for each in failures), **changes)
    return route_problem(problem, LEVELS["highest"], machine, "ieee", True)


def test_one_kernel_in_gluon_does_not_bar_the_other():
    square, skinny = (frozenset([on_h100(each).plan.product_kernel]) for each in (SQUARE, SKINNY))
    assert on_h100(SQUARE, square).plan.product_kernel == "dotwise_presplit[fp16x3, 128x128x64]"
    assert on_h100(SKINNY, square).plan == on_h100(SKINNY).plan
    assert on_h100(SQUARE, skinny).plan == on_h100(SQUARE).plan
    named = route_problem(SQUARE, FP16X3, on_h100(SQUARE, square).machine)
    plain = replace(on_h100(SQUARE, square).plan, recompute=None)
    assert (named.plan, named.reason.endswith(" broke")) == (plain, True)


def test_a_plan_that_is_left_must_still_beat_pytorch():
    long = describe(Strided((128, 147456), (147456, 1)), Strided((147456, 128), (128, 1)))
    assert on_h100(long).engine == "triton"
    route = on_h100(long, frozenset(["dotwise_reduce"]))
    assert (route.engine, route.reason.endswith("dotwise_reduce broke")) == ("torch", True)
    assert on_h100(long, short_of_memory=True).engine == "torch"
