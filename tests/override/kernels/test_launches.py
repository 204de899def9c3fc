"""Which binary each launch gets. Triton compiles for real, and a stand-in for the GPU takes the launches."""

import subprocess
import sys
from inspect import getmembers, isfunction

import pytest

from tests.override.kernels import scenarios

pytestmark = pytest.mark.oldest_triton

SCENARIOS = {
    name: each
    for name, each in getmembers(scenarios, isfunction)
    if each.__module__ == scenarios.__name__ and not each.__code__.co_argcount
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_that(compiler, scenario):
    compiler(SCENARIOS[scenario])


def test_a_program_that_has_blocked_triton_gets_no_warning_about_its_kernels():
    program = "import sys; sys.modules['triton'] = None; import dotwise; dotwise.enable('highest')"
    subprocess.run([sys.executable, "-c", program], check=True)
