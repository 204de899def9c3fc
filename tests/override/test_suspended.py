"""PyTorch switches TF32 off inside some operators and their gradients, while its flag still reads "tf32"."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dotwise
from dotwise.numerics.judge import normwise
from dotwise.ops.gemm.operator import OPERATOR
from dotwise.override.hooks import precision_for
from dotwise.runtime.compat import flags
from dotwise.runtime.settings import setting_in_force
from tests.support import DEVICE, setting


class AtEachProduct(TorchDispatchMode):
    def __init__(self, ask):
        super().__init__()
        self.ask, self.answers = ask, set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket is torch.ops.aten.mm:
            self.answers.add(self.ask())
        return function(*arguments, **(options or {}))


def answers(function, ask):
    with setting("high"), AtEachProduct(ask) as mode:
        function(torch.eye(3, requires_grad=True))
    return mode.answers


def _gradient(function):
    return lambda x: torch.autograd.grad(function(x).sum(), x)


@pytest.mark.parametrize(
    ("function", "suspended"),
    [
        (lambda x: x @ x, False),
        (_gradient(lambda x: x @ x), False),
        (lambda x: torch.linalg.matrix_power(x, 5), True),
        (_gradient(torch.linalg.cholesky), True),
    ],
)
def test_the_setting_and_every_level_follow_that_and_a_scheme_stays(function, suspended):
    def ask():
        given = (precision_for(each, "cuda", OPERATOR)[0] for each in (None, "high", "medium", "tf32"))
        return setting_in_force("cuda", None), *given

    expected = ("ieee", "highest", "highest", "highest") if suspended else ("tf32", None, "high", "medium")
    assert answers(function, ask) == {(*expected, "tf32")}


@pytest.mark.parametrize(
    ("override", "level", "expected"), [("0", "high", ["ieee", "tf32"]), ("1", "highest", ["ieee", "tf32"])]
)
def test_nvidias_own_switch_counts_where_that_is_more_accurate(monkeypatch, override, level, expected):
    monkeypatch.setattr("dotwise.runtime.settings._nvidia_override", lambda: override)
    with setting(level):
        assert [setting_in_force("cuda", each) for each in (None, "highest")] == expected


@pytest.mark.gpu
def test_highest_holds_while_that_switch_forces_tf32_on_pytorch():
    program = """
import torch, dotwise
a, b = torch.randn(2, 256, 256, device="cuda")
dotwise.testing.assert_matmul_close(dotwise.matmul(a, b, precision="highest"), a, b, precision="highest")
with dotwise.enabled("highest"):
    dotwise.testing.assert_matmul_close(a @ b, a, b, precision="highest")
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"NVIDIA_TF32_OVERRIDE": "1"}, check=True
    )


def test_in_strict_mode_not_seeing_that_is_an_error(monkeypatch):
    monkeypatch.setattr(flags, "SEES_TF32_SUSPENDED", False)
    with pytest.raises(RuntimeError, match="cannot tell where"):
        precision_for("high", "cuda", OPERATOR)


def test_where_that_cannot_be_seen_reduced_precision_is_left_to_pytorch_with_a_warning(lenient, monkeypatch):
    monkeypatch.setattr(flags, "SEES_TF32_SUSPENDED", False)
    assert precision_for(None, "cuda", OPERATOR) == (None, None)
    with setting("high"):
        with pytest.warns(RuntimeWarning, match="cannot tell where"):
            assert precision_for(None, "cuda", OPERATOR)[1]
        assert precision_for("high", "cuda", OPERATOR)[1]
        assert precision_for("highest", "cuda", OPERATOR) == ("highest", None)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("precision", [None, "high"])
@pytest.mark.parametrize(
    "function",
    [lambda x: torch.linalg.matrix_power(x, 5), torch.linalg.matrix_exp],
    ids=["matrix_power", "matrix_exp"],
)
def test_an_operator_that_suspends_tf32_is_routed_and_as_accurate_as_pytorchs(
    fast, taken, function, precision
):
    a = torch.randn(8192, 8192, device=DEVICE) / 8192**0.5
    exact = function(a.double())
    with setting("high"):
        theirs = function(a)
        with dotwise.enabled(precision):
            ours = function(a)
    assert {scheme for _, scheme in taken} == {"fp16x3"}
    assert torch.equal(theirs, function(a))
    assert normwise([ours], [exact]) <= normwise([theirs], [exact])
