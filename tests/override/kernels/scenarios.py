"""Programs that launch compiled kernels on the stand-in. Each runs in the process where Triton compiles."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.runtime.errors import OutOfResources

import dotwise
from dotwise.language import raising
from dotwise.runtime import fallback
from tests.override.kernels import library
from tests.override.kernels.card import card, inductor_on, multiplied

A, B = torch.ones(32, 64), torch.ones(64, 32)


def afresh(kernel=library.product):
    """Forget the kernel's binaries, as a new process would. Those on disk stay."""
    kernel.device_caches.clear()


def each_state_gets_its_own_binary_from_memory_and_from_disk():
    with card() as gpu:
        for _ in range(2):
            afresh()
            for precision, expected in (
                (None, "tf32"),
                ("highest", "bf16"),
                ("high", "tf32"),
                ("ieee", "bf16"),
            ):
                with dotwise.enabled(precision):
                    library.run(A, B)
                assert gpu.last == {expected}
        assert len({each.hash for each in gpu.launches}) == 2


def a_kernel_that_a_deleted_environment_has_cached_is_raised():
    with card() as gpu:
        afresh()
        library.run(A, B)
        (kernel,) = next(iter(library.product.device_caches.values()))[0].values()
        kernel.metadata = kernel.metadata._replace(extern_libs=[["libdevice", "/gone/libdevice.10.bc"]])
        with dotwise.enabled("highest"):
            library.run(A, B)
        assert gpu.last == {"bf16"}


def a_kernel_with_no_coarse_dot_is_compiled_once():
    with card() as gpu, patch.object(raising.RaisedSource, "__init__", side_effect=AssertionError):
        for way in ("ieee", "float16"):
            library.run(A, B, way)
            with dotwise.enabled("highest"):
                library.run(A, B, way)
            assert gpu.launches[-1] is gpu.launches[-2]


def a_tl_dot_keeps_its_instruction():
    with card() as gpu, dotwise.enabled("highest"):
        library.run(A, B, "tl_dot")
        assert gpu.last == {"tf32"}


def a_handle_from_warmup_is_raised():
    with card() as gpu:
        launch = library.product.warmup(A, B, A, 64, "bare", 32, grid=(1,))[1, 1, 1]
        with dotwise.enabled("highest"):
            launch(A, B, A, 64, "bare", 32)
        launch(A, B, A, 64, "bare", 32)
        assert list(map(multiplied, gpu.launches)) == [{"bf16"}, {"tf32"}]


def a_workers_block_raises_no_launch_of_the_main_thread():
    with card() as gpu, ThreadPoolExecutor(1) as worker:
        block = dotwise.enabled("highest")
        worker.submit(block.__enter__).result()
        worker.submit(library.run, A, B).result()
        library.run(A, B)
        worker.submit(block.__exit__).result()
        assert list(map(multiplied, gpu.launches)) == [{"bf16"}, {"tf32"}]


def an_autotuner_chooses_apart_for_each_state_in_memory_and_on_disk():
    with card() as gpu, TemporaryDirectory() as folder:

        def clock(launch, quantiles):
            launch()
            return [float((gpu.last == {"tf32"}) == (gpu.launches[-1].num_warps == 4))] * 3

        def warps(tuned, precision):
            with dotwise.enabled(precision):
                library.run(A, B, kernel=tuned)
            return gpu.launches[-1].num_warps

        from triton.runtime import autotuner, cache

        def in_folder(key):
            with patch.dict(os.environ, TRITON_CACHE_DIR=folder):
                return cache.get_cache_manager(key)

        with patch.object(autotuner, "get_cache_manager", in_folder):
            for do_bench in (clock, pytest.fail):
                tuned = library.make_tuned(do_bench=do_bench, cache_results=True)
                assert [warps(tuned, each) for each in (None, "highest", None, "highest")] == [2, 4, 2, 4]


def an_attention_loop_with_heads_of_128_still_fits():
    with card() as gpu, dotwise.enabled("highest"):
        library.attention(*torch.ones(3, 64, 128), num_stages=3)
        assert (gpu.last, gpu.launches[-1].num_stages) == ({"bf16"}, 3)


def a_twin_that_does_not_fit_gets_fewer_stages_and_then_fma():
    a, b = torch.ones(64, 128), torch.ones(128, 64)

    def twin_within(limit, refuses=lambda binary: False):
        afresh()
        with card() as gpu:
            library.run(a, b)
        with card(shared_memory=limit) as gpu, dotwise.enabled("highest"):
            gpu.refuses = refuses
            library.run(a, b)
        return gpu.launches[-1]

    whole = twin_within(None)
    fewer = twin_within(whole.shared - 1)
    assert (multiplied(fewer), fewer.num_stages) == ({"bf16"}, whole.num_stages - 1)
    assert multiplied(twin_within(None, lambda binary: b"guard.py" in binary)) == set()
    with pytest.raises(OutOfResources, match=r"cannot raise the dot at \S*library.py:\d+ .*shared memory"):
        twin_within(1024)
    afresh()


def a_twin_that_fails_to_build_warns_once_and_takes_fma():
    make_ir = raising.RaisedSource.make_ir

    def failing(source, *arguments):
        if source.raised_to == "highest":
            raise RuntimeError("a pass failed")
        return make_ir(source, *arguments)

    afresh()
    with (
        card() as gpu,
        dotwise.enabled("highest"),
        patch.multiple(raising.RaisedSource, make_ir=failing),
        patch.object(raising, "SOURCE_HASH", "not on disk"),
        patch.dict(os.environ, {fallback.STRICT: "0"}),
        pytest.warns(
            RuntimeWarning, match="product by slower FMA, after RuntimeError: a pass failed"
        ) as warned,
    ):
        _ = [library.run(A, B) for _ in range(2)]
    assert (gpu.last, sum(each.category is RuntimeWarning for each in warned)) == (set(), 1)
    afresh()


@gluon.jit
def in_gluon(out):
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    x = gl.full([64, 16], 1, gl.float32, gl.DotOperandLayout(0, layout, 1))
    y = gl.full([16, 8], 1, gl.float32, gl.DotOperandLayout(1, layout, 1))
    total = mma_v2(x, y, gl.full([64, 8], 0, gl.float32, layout), "tf32")
    gl.store(out + gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.sum(total, 1))


def a_dot_in_gluon_is_refused_with_its_file_and_line():
    with card() as gpu:
        in_gluon[1,](A)
        with dotwise.enabled("highest"), pytest.raises(RuntimeError, match="in Gluon") as refusal:
            in_gluon[1,](A)
    path, line = re.search(r"the dot at (\S+):(\d+) ", str(refusal.value)).groups()
    with open(path, encoding="utf-8") as file:
        assert ("mma_v2(" in file.readlines()[int(line) - 1], len(gpu.launches)) == (True, 1)


def a_measured_report_lists_the_coarse_dots_of_the_kernels_that_ran():
    with card():
        library.run(A, B, "in a helper")
        for precision, expected in ((None, ["tl.dot"]), ("highest", [])):
            with dotwise.report(precision) as found:
                library.run(A, B, "in a helper")
                library.run(A, B, "ieee")
            assert [each["what"] for each in found.as_dict()["coarse"]] == expected
            assert ("library.py:14 " in str(found)) == bool(expected)


def a_compiled_function_is_raised_in_the_block_alone():
    with inductor_on() as gpu:
        compiled = torch.compile(lambda a, b: library.run(a, b), fullgraph=True)
        for precision in (None, "highest", None):
            with dotwise.enabled(precision):
                compiled(A, B)
        assert list(map(multiplied, gpu.launches)) == [{"tf32"}, {"bf16"}, {"tf32"}]


def a_compiled_kernel_that_came_from_a_worker_is_raised():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    precompile = CachingAutotuner.precompile

    def as_from_a_worker(tuner, *arguments, **options):
        if not gpu.launches:
            whole = copy(tuner.fn)
            precompile(tuner, warm_cache_only=True)
            tuner.prepare_for_pickle()
            options["reload_kernel"] = lambda: SimpleNamespace(fn=whole)
        precompile(tuner, *arguments, **options)

    with inductor_on() as gpu, patch.object(CachingAutotuner, "precompile", as_from_a_worker):
        compiled = torch.compile(lambda a, b: library.run(a, b, "allowed"), fullgraph=True)
        for precision in (None, "highest", None):
            with dotwise.enabled(precision):
                compiled(A, B)
        assert list(map(multiplied, gpu.launches)) == [{"tf32"}, {"bf16"}, {"tf32"}]


def a_precision_inside_a_compiled_function_raises_only_the_kernels_that_it_covers():
    layer = library.Layer()

    def program(a, b):
        plain = library.run(a, b)
        with dotwise.enabled("highest"):
            inside = library.run(plain, plain)
        return layer(inside, inside)

    with inductor_on() as gpu, dotwise.assign(layer, {"*": "fp16x3"}):
        torch.compile(program, fullgraph=True)(A[:, :32].contiguous(), B[:32])
        assert list(map(multiplied, gpu.launches)) == [{"tf32"}, {"bf16"}, {"bf16"}]
