"""The `dot_precision` fixture and `--dotwise-target`. Only that option loads PyTorch and Triton."""

from contextlib import ExitStack

import pytest

from dotwise.numerics.schemes import DOT_SCHEMES


@pytest.fixture(params=list(DOT_SCHEMES))
def dot_precision(request: pytest.FixtureRequest) -> str:
    """Run the test once for each precision that `tl_dot` takes."""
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

    from dotwise.emulate.targets import find_modelled
    from dotwise.hardware.toolchain import interpreter_shortfall

    try:
        target = find_modelled(name)
    except ValueError as error:
        raise pytest.UsageError(f"--dotwise-target: {error}") from None
    if shortfall := interpreter_shortfall():
        raise pytest.UsageError(f"--dotwise-target: {shortfall}")

    from dotwise.emulate.dialect import as_the_compiler_reads
    from dotwise.emulate.interpreter import emulating
    from dotwise.emulate.libdevice import interpreted_libdevice
    from dotwise.emulate.machine import standing_in
    from dotwise.hardware import devices
    from dotwise.runtime.untimed import untimed_autotuning

    for context in (
        emulating(target),
        untimed_autotuning(),
        interpreted_libdevice(),
        as_the_compiler_reads(),
    ):
        stack.enter_context(context)
    if not (devices.count("cuda") or devices.count("xpu")):
        stack.enter_context(standing_in(target))


def pytest_report_header(config: pytest.Config) -> list[str]:
    name = config.getoption("dotwise_target")
    return [f"dotwise: Triton's interpreter computes dots as {name} does"] if name else []
