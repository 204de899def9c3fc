"""`current_level` and `current_dot_precision` under PyTorch's flags and dotwise's own precisions."""

import pytest
import torch

import dotwise
from dotwise.numerics.schemes import LEVELS
from tests.support import setting


@pytest.mark.parametrize("device", ["cpu", "sm_90", "gfx942"])
@pytest.mark.parametrize("level", LEVELS)
def test_with_no_precision_named_the_level_is_pytorchs(level, device):
    with setting(level):
        assert dotwise.current_level(device) == level
        with dotwise.enabled():
            assert dotwise.current_level(device) == level


def test_a_flag_that_is_set_for_one_backend_gives_that_devices_level():
    with setting("highest"):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert [dotwise.current_level(each) for each in ("sm_90", "cpu")] == ["high", "highest"]


@pytest.mark.parametrize(
    ("precision", "ops", "expected"),
    [
        ("highest", None, ("highest", "ieee")),
        ("fp16x3", ["kernels"], ("highest", "ieee")),
        ("highest", ["matmul"], ("highest", "ieee")),
        ("highest", ["linalg"], ("high", "tf32")),
        ("medium", None, ("medium", "tf32")),
        ("bf16x3", None, ("high", "tf32")),
    ],
)
def test_a_named_precision_holds_over_pytorchs(precision, ops, expected):
    with setting("high"), dotwise.enabled(precision, ops=ops):
        assert (dotwise.current_level("sm_90"), dotwise.current_dot_precision("sm_90")) == expected


def test_a_coarse_precision_does_not_make_the_name_for_tl_dot_coarser_than_pytorchs():
    with setting("highest"), dotwise.enabled("high"):
        assert (dotwise.current_level("sm_90"), dotwise.current_dot_precision("sm_90")) == ("high", "ieee")


class Asking(torch.nn.Module):
    def forward(self, x):
        return x + len(dotwise.current_level("sm_90"))


def levels(*results):
    return [next(name for name in LEVELS if len(name) == each) for each in results]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_level_follows_blocks_and_modules_also_in_code_that_was_compiled_earlier(compiled):
    torch.compiler.reset()
    plain, assigned, zero = Asking(), Asking(), torch.zeros(())

    def program(x):
        with dotwise.enabled("medium"):
            inside = plain(x), assigned(x)
        return plain(x), *inside

    program = torch.compile(program, backend="aot_eager", fullgraph=True) if compiled else program
    with setting("high"):
        assert levels(*program(zero)) == ["high", "medium", "medium"]
        with dotwise.enabled("highest"):
            assert levels(*program(zero)) == ["highest", "medium", "medium"]
        with dotwise.assign(assigned, {"*": "highest"}):
            assert levels(*program(zero)) == ["high", "medium", "highest"]


def test_a_backward_pass_gets_the_level_of_its_forward_pass():
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            seen.append(dotwise.current_level("sm_90"))
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            seen.append(dotwise.current_level("sm_90"))
            return gradient

    with setting("high"):
        with dotwise.enabled("highest"):
            result = Noting.apply(torch.ones((), requires_grad=True))
        result.backward()
    assert seen == ["highest", "highest"]
