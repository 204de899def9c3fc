"""What `--dotwise-target` adds to Triton's interpreter, so that a library's own tests run."""

import pytest
import torch

from dotwise.emulate.targets import MODELLED_TARGETS
from dotwise.hardware import toolchain

if not toolchain.interpreting():
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.errors import InterpreterError

from dotwise.emulate.dialect import as_the_compiler_reads
from dotwise.emulate.libdevice import interpreted_libdevice
from dotwise.emulate.machine import standing_in
from dotwise.runtime.untimed import untimed_autotuning

pytestmark = pytest.mark.oldest_triton

exp = tl.exp


@triton.jit
def add(x, LEAST: tl.constexpr, BLOCK: tl.constexpr, ONE: tl.constexpr):
    tl.static_assert(BLOCK >= LEAST, "too small")
    tl.store(x, tl.load(x) + BLOCK * ONE)


def tuned(**options):
    configs = [triton.Config({"BLOCK": size}) for size in (1, 2, 4)]
    return triton.autotune(configs, ["LEAST"], **options)(triton.heuristics({"ONE": lambda given: 1})(add))


@pytest.mark.parametrize(
    ("least", "options", "block"),
    [
        (1, {}, 1),
        (3, {}, 4),
        (1, {"prune_configs_by": {"early_config_prune": lambda configs, *_, **__: configs[1:]}}, 2),
    ],
)
def test_an_autotuned_kernel_runs_once_with_the_first_configuration_that_it_can(least, options, block):
    kernel, x = tuned(**options), torch.zeros(1)
    with untimed_autotuning():
        kernel[1,](x, least)
        kernel[1,](x, least)
    assert (x.item(), kernel.best_config.kwargs["BLOCK"]) == (2 * block, block)


def test_a_kernel_that_no_configuration_suits_fails_with_its_own_words():
    with untimed_autotuning(), pytest.raises(InterpreterError, match="too small"):
        tuned()[1,](torch.zeros(1), 8)


def test_a_loops_counter_is_a_tensor_and_a_function_may_have_another_name():
    @triton.jit
    def kernel(x, n):
        for i in range(1, n):
            tl.store(x + i, exp(i.to(tl.float32)))
        for i in tl.range(2**31, 2**31 + 1, num_stages=1):
            tl.store(x, (i >> 31).to(tl.float32))
        for i in tl.static_range(1):
            tl.static_assert(isinstance(i, int))

    x = torch.zeros(4)
    with as_the_compiler_reads():
        kernel[1,](x, 4)
    assert torch.allclose(x, torch.arange(4.0).exp(), rtol=2**-22, atol=0)


def test_libdevice_gives_rounded_results_and_refuses_16_bits():
    @triton.jit
    def kernel(x, y):
        at = tl.arange(0, 4)
        values = tl.load(x + at)
        tl.store(y + at, tl.where(libdevice.isnan(values), 7.0, libdevice.tanh(values)))
        tl.store(y + 4 + at, libdevice.pow(libdevice.round(values), 2.0) + libdevice.rsqrt(4.0))

    x, y = torch.tensor([-2.5, 0.3, 1.5, torch.nan]), torch.zeros(2, 4)
    with interpreted_libdevice():
        kernel[1,](x, y)
        with pytest.raises(InterpreterError, match="libdevice takes no fp16"):
            kernel[1,](x.half(), y)
    assert torch.equal(y[0], x.double().tanh().float().nan_to_num(7))
    assert y[1, :3].tolist() == [9.5, 0.5, 4.5]


@pytest.mark.parametrize(
    ("name", "target", "capability", "shared"),
    [("sm_90", ("cuda", 90, 32), (9, 0), 232448), ("gfx942", ("hip", "gfx942", 64), (9, 4), 65536)],
)
def test_triton_and_pytorch_answer_for_the_target_and_then_no_longer(name, target, capability, shared):
    before = torch.cuda.get_device_capability
    with standing_in(MODELLED_TARGETS[name]):
        driver = triton.runtime.driver.active
        assert tuple(vars(driver.get_current_target()).values()) == target
        assert driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"] == shared
        assert tl.target_info.is_hip() == (target[0] == "hip")
        assert torch.cuda.get_device_capability(0) == capability
        assert triton.testing.do_bench(lambda: sum(range(1000)), warmup=1, rep=1) > 0
        with torch.cuda.device(driver.get_active_torch_device()):
            made = torch.ones(2, device="cuda:0"), torch.ones(2).cuda(), torch.nn.Linear(1, 1).to("cuda").bias
        assert ({each.device.type for each in made}, torch.cuda.is_available()) == ({"cpu"}, False)
    assert (torch.cuda.get_device_capability, tl.target_info.current_target()) == (before, None)


@pytest.mark.parametrize(
    ("triton_version", "numpy_version"), [((3, 6), "2.4.1"), ((3, 6), "2.3.5"), ((3, 7), "2.10.0")]
)
def test_a_numpy_that_the_interpreter_cannot_run_under_is_named(monkeypatch, triton_version, numpy_version):
    monkeypatch.setattr("numpy.__version__", numpy_version)
    monkeypatch.setattr(toolchain, "table_version", lambda: triton_version)
    assert ("pip install 'numpy<2.4'" in (toolchain.interpreter_shortfall() or "")) == (
        numpy_version == "2.4.1"
    )
