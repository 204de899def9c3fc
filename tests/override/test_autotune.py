"""`max-autotune` tries no kernel of its own on a call that the drop-in takes, and all of them on others."""

import pytest
import torch
from torch.nn import functional

import dotwise
from tests.support import DEVICE, LOST, whole

CALLS = {
    "mm": (torch.mm, [(64, 32), (32, 48)]),
    "addmm": (lambda a, b, bias: torch.addmm(bias, a, b, beta=2), [(64, 32), (32, 48), (48,)]),
    "bmm": (torch.bmm, [(2, 64, 32), (2, 32, 48)]),
    "convolution": (lambda x, w: functional.conv2d(x, w, padding=1), [(2, 16, 8, 8), (16, 16, 3, 3)]),
}


class Template:
    """Stands for a kernel of Inductor's own, of which a CPU has none."""

    name = "template"


class Seen(Exception):
    """Carries the names of the choices that are left."""


@pytest.fixture
def choices_left(monkeypatch):
    """Gives a function that compiles a call up to where Inductor would time its choices."""
    from torch._inductor.select_algorithm import get_algorithm_selector_cache

    def stop(choices):
        raise Seen(" ".join(["left:", *(each.name for each in choices), "."]))

    def compile(name):
        (function, shapes), selector = CALLS[name], get_algorithm_selector_cache()
        filters = [lambda choices: [Template(), *choices], *selector.preprocessing_fns, stop]
        monkeypatch.setattr(selector, "preprocessing_fns", filters)
        torch.compiler.reset()
        options = {"fx_graph_cache": False, "shape_padding": False}
        with pytest.raises(Exception, match="left: ") as raised:
            torch.compile(function, options=options)(*(torch.randn(x, device=DEVICE) for x in shapes))
        return str(raised.value).partition("left: ")[2].partition(" .")[0].split()

    return compile


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_is_taken_has_one_choice(choices_left, name):
    with dotwise.enabled("fp16x3"):
        assert choices_left(name) == [name]


@pytest.mark.parametrize("asked", [{"precision": "highest"}, {"precision": "fp16x3", "ops": ["attention"]}])
def test_a_call_that_is_not_taken_keeps_every_choice(choices_left, asked):
    with dotwise.enabled(**asked):
        assert choices_left("mm") == ["template", "mm"]


def test_every_call_keeps_its_choices_once_the_drop_in_is_off(choices_left):
    with dotwise.enabled("fp16x3"):
        pass
    assert choices_left("mm") == ["template", "mm"]


@pytest.mark.gpu
def test_the_scheme_holds_under_max_autotune():
    a, b = whole(2, 256, 256, device=DEVICE).detach()
    torch.compiler.reset()
    with dotwise.enabled("tf32"):
        found = torch.compile(torch.mm, mode="max-autotune-no-cudagraphs")(a * LOST, b)
    assert torch.equal(found, a @ b)
