"""Which binary each launch gets. Triton compiles for real, and a stand-in for the GPU takes the launches."""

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
