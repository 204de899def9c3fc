"""The drop-in beside another library that replaces the same kernels."""

from contextlib import ExitStack

import pytest
import torch

import dotwise
from tests.override.test_switch import in_force

pytestmark = [
    pytest.mark.usefixtures("cpu"),
    pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously"),
]


@pytest.fixture
def arrive():
    """Gives a function that puts a kernel over `mm`, and returns a function that removes it again."""

    def register(**options):
        library, beneath = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::mm", "CPU")
        library.impl("mm", beneath.call_boxed, "CPU", with_keyset=True, **options)
        stack.callback(library._destroy)
        return library._destroy

    with ExitStack() as stack:
        yield register


def handed_back():
    return (torch.ones(2, 2).double() @ torch.ones(2, 2).double()).sum().item() == 8


def test_products_run_after_the_library_beneath_has_left(arrive):
    leave = arrive()
    dotwise.enable("tf32")
    leave()
    assert (handed_back(), in_force()) == (True, "tf32")
    dotwise.disable()
    assert (handed_back(), in_force()) == (True, None)


def test_products_run_when_a_library_leaves_and_comes_back_on_top(arrive):
    leave = arrive()
    dotwise.enable("tf32")
    leave()
    arrive()
    assert (handed_back(), in_force()) == (True, "tf32")
    dotwise.disable()
    assert (handed_back(), in_force()) == (True, None)


def test_a_library_on_top_needs_no_leave_to_register_and_outlives_the_drop_in(arrive):
    dotwise.enable("tf32")
    arrive(allow_override=False)
    assert in_force() == "tf32"
    dotwise.disable()
    assert (handed_back(), in_force()) == (True, None)
