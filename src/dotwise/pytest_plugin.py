"""The `dot_precision` fixture and `--dotwise-target`. Only that option loads PyTorch and Triton.

Under that option, an autotuned kernel runs once, with its first valid configuration. Questions about the GPU
get the target's answers, and `device="cuda"` gives a tensor on the CPU. `torch.cuda.is_available()` and
`is_cuda` stay false, so tests that skip on them need another condition. Inline assembly, `warmup`, a default
device of "cuda" and CUDA generators do not work. Triton 3.6's interpreter needs NumPy older than 2.4, which
the `triton` extra picks.
"""

from contextlib import ExitStack

import pytest

from dotwise.numerics.schemes import DOT_SCHEMES


@pytest.fixture(params=list(DOT_SCHEMES))
def dot_precision(request: pytest.FixtureRequest) -> str:
    """Run the test once for each scheme that `tl_dot` takes."""
    return request.param


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("dotwise").addoption(
        "--dotwise-target",
        metavar="TARGET",
        help="run Triton kernels in its interpreter, with every dot computed as on this GPU, such as sm_90",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Switch the interpreter on before any conftest.py imports kernels, which is when Triton reads the
    switch."""
    if (name := early_config.known_args_namespace.dotwise_target) is None:
        return
    stack = ExitStack()
    early_config.add_cleanup(stack.close)
    stack.enter_context(pytest.MonkeyPatch.context()).setenv("TRITON_INTERPRET", "1")

    from dotwise.emulate.targets import find_named
    from dotwise.hardware.toolchain import interpreter_shortfall

    try:
        target = find_named(name)
    except ValueError as error:
        raise pytest.UsageError(f"--dotwise-target: {error}") from None
    if shortfall := interpreter_shortfall():
        raise pytest.UsageError(f"--dotwise-target: {shortfall}")

    from dotwise.emulate.interpreter import emulating
    from dotwise.emulate.libraries import serving_libraries

    stack.enter_context(emulating(target))
    stack.enter_context(serving_libraries(target))


def pytest_report_header(config: pytest.Config) -> list[str]:
    if not (name := config.getoption("dotwise_target")):
        return []
    from dotwise.emulate.targets import MODELLED_TARGETS

    doubt = "" if name in MODELLED_TARGETS else ", but for the order of the sums, which is unknown"
    return [f"dotwise: Triton's interpreter computes dots as {name} does{doubt}"]
