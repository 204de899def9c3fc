import gc
import inspect
import os
import random
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, Phase, is_hypothesis_test, settings
from torch.utils._triton import has_triton

if torch.cuda.is_available():
    # torch.compile remembers its first answer, which must not come from a test that hides the GPU.
    has_triton()
else:
    # Triton reads this when it is imported, and when the kernels are.
    os.environ["TRITON_INTERPRET"] = "1"

# Any fallback raises, here and in the programs that tests start.
os.environ["DOTWISE_STRICT"] = "1"

# Rates that `dotwise calibrate` has saved would change the routes. Downloaded models stay where they are.
os.environ.setdefault("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
_cache = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _cache.name

pytest.register_assert_rewrite("tests.support", "tests.language.running")

import dotwise
import tests.compiler
import tests.interpreter
import tests.machines
import tests.memory
from dotwise.emulate.targets import MODELLED_TARGETS
from dotwise.hardware import devices, toolchain
from dotwise.numerics.schemes import FP16X3, LEVELS, SCHEMES
from dotwise.override import slots
from dotwise.runtime import fallback, history
from scripts.digests import FOLDERS, PARTS, part_of
from tests.support import DEVICE, setting

if not toolchain.triton_shortfall():
    for _folder in FOLDERS.values():
        if find_spec(f"dotwise.ops.{_folder}.probe"):
            import_module(f"dotwise.ops.{_folder}.probe")

if DEVICE.type == "cuda":
    # Inductor would swap the assembler, and later tests would run other binaries than users do.
    os.environ.setdefault(
        "TRITON_PTXAS_PATH", str(Path(find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas")
    )

# The thread through which xdist talks to a worker runs no operator.
slots.WAITS.add(("execnet.gateway_base", "read"))

if toolchain.interpreting():
    tests.interpreter.speed_up()

# The workers inherit this. They load NumPy before they get here, and its idle threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    # For the programs that tests start, whose idle threads would spin on the other workers' cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    # The workers take every core, so none is idle to compile kernels ahead.
    os.environ["LOCAL_WORLD_SIZE"] = str(max(os.cpu_count() // 2, 1))

# No shrinking: under the interpreter, or with a compile for each layout, it takes many minutes.
settings.register_profile(
    "seeded",
    phases=[Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--part", choices=PARTS, action="append", help="run only the tests of this part")
    parser.addoption("--again", action="append", default=[], help="of this test's part, run only such tests")


class _NamingFailures:
    """Prints each failure as it happens, since a GPU run may be cut off before pytest's summary."""

    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_configure(config):
    if config.getoption("part"):
        config.pluginmanager.register(_NamingFailures())


def _in_results(item):
    """A test's name as `scripts/test-gpu` reads it from pytest's results."""
    return f"{item.parent.nodeid.replace('.py', '').replace('::', '/')}::{item.name}"


def _uses_the_card(item):
    """A test with the CPU as its parameter, or in a file that never names the device, is left to CI."""
    given = [x for x in getattr(getattr(item, "callspec", None), "params", {}).values() if isinstance(x, str)]
    if item.get_closest_marker("timed") or item.path.name == "test_pytest_plugin.py":
        return False
    if item.get_closest_marker("gpu"):
        return True
    if item.get_closest_marker("compiles") or "cpu" in given:
        return False
    if "kernels" in (*given, *item.fixturenames) or item.nodeid.startswith("tests/language/"):
        return True
    code = inspect.unwrap(item.function).__code__
    marked = any("cpu" in each.args for each in item.iter_markers("usefixtures"))
    on_cpu = marked or "cpu" in code.co_varnames[: code.co_argcount]
    return "DEVICE" in (code.co_names if on_cpu else vars(item.module))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        DEVICE.type == "cuda" and devices.describe_gpu(DEVICE).target.runs(FP16X3)
    ):
        pytest.skip("needs a GPU with tensor cores")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if parts := config.getoption("part"):
        items[:] = [each for each in items if part_of(each.nodeid) in parts]
    again = config.getoption("again")
    resumed = set(map(part_of, again))
    items[:] = [x for x in items if part_of(x.nodeid) not in resumed or _in_results(x) in again]
    for item in items:
        if "compiler" in item.fixturenames:
            item.add_marker("compiles")
        if _uses_the_card(item):
            item.add_marker("card")
    if DEVICE.type == "cuda":
        # Neighbours would compile the same kernel side by side, or queue for the GPU's memory.
        random.Random(0).shuffle(items)
        # Drawn layouts take longest, so they go first. `tl_dot`'s are short, and spill, so they go last.
        items.sort(key=lambda item: (not is_hypothesis_test(item.function), "test_matrix.py" in item.nodeid))


@pytest.fixture(autouse=True)
def _sharing_the_gpu(request, tmp_path_factory):
    """The processes of a run must not keep memory that the others need."""
    large = request.node.get_closest_marker("large")
    with FileLock(tmp_path_factory.getbasetemp().parent / "large.lock") if large else nullcontext():
        yield
        if DEVICE.type == "cuda" and torch.cuda.is_initialized():
            tests.memory.give_back()


@pytest.fixture(autouse=True)
def _without_earlier_graphs():
    """A test's graphs end with it, so their precisions need no hooks afterwards."""
    yield
    if history.in_use:
        history.forget()
        dotwise.disable()


@pytest.fixture(autouse=True)
def _without_earlier_routes():
    """Routes and variants outlast a shape, so they would keep what an earlier test has patched."""
    fallback.forget_routes()


@pytest.fixture
def alone(monkeypatch):
    """Start with no hooks, and let them be removed whatever threads earlier tests have left."""
    monkeypatch.setattr(slots, "others_are_idle", lambda: True)
    dotwise.disable()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernels():
    """The device on which a scheme runs the Triton kernels: the GPU, or the CPU under the interpreter."""
    if shortfall := toolchain.triton_shortfall():
        pytest.skip(shortfall)
    return DEVICE


@pytest.fixture
def levels(kernels, monkeypatch):
    """The same device, on which a level may take the kernels too: the interpreter then passes for an H100."""
    if kernels.type == "cpu":
        monkeypatch.setattr("dotwise.runtime.machine.INTERPRETED_PRECISIONS", {None, *LEVELS, *SCHEMES})
    return kernels


@pytest.fixture
def cpu(monkeypatch):
    """The CPU as users have it, where a scheme runs in PyTorch operations."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return torch.device("cpu")


@pytest.fixture(params=["cpu", "kernels"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["highest", "medium"])
def any_setting(request):
    """Runs a test with PyTorch at its most and at its least precise."""
    with setting(request.param):
        yield


@pytest.fixture
def emulating():
    """Makes the interpreter compute as the target that it is given, as `--dotwise-target` does."""
    if not toolchain.interpreting():
        pytest.skip("needs Triton's interpreter")
    from dotwise.emulate import interpreter

    with ExitStack() as stack:
        yield lambda name: stack.enter_context(interpreter.emulating(MODELLED_TARGETS[name]))


@pytest.fixture(scope="session")
def compiler():
    """Calls a function in a process where Triton compiles."""
    if shortfall := toolchain.triton_shortfall():
        pytest.skip(shortfall)
    with tests.compiler.start() as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.fixture
def machine(monkeypatch):
    """Mocks a machine with the cards that it is given, for one test."""
    yield partial(tests.machines.install, monkeypatch)
    tests.machines.forget()


@pytest.fixture
def fast():
    if devices.describe_gpu(DEVICE).target.rates is None:
        pytest.skip("splitting does not pay on this GPU")


@pytest.fixture
def lenient(monkeypatch):
    """As users have it: a fallback warns, and nothing has fallen back yet."""
    monkeypatch.delenv(fallback.STRICT)
    monkeypatch.setattr(fallback, "_warned", set())
    monkeypatch.setattr(fallback, "_failures", defaultdict(list))
    fallback.forget_routes()
    yield
    fallback.forget_routes()


@pytest.fixture
def reporting():
    """Records a block in this process. Gives a function that returns the report, once the block has ended."""

    @contextmanager
    def record(precision=None, check=False, target=None):
        with dotwise.report(precision, target=target, check=check) as found:
            yield found.read

    return record


def pytest_collection_finish():
    """Spare the garbage collector all that the imports have made, which it would walk again and again."""
    gc.freeze()
