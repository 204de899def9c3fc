"""A fix with a precision that the kernel does not have yet."""

import os
import runpy
from pathlib import Path

import pytest
import torch

from dotwise.testing import assert_matmul_close
from tests.support import setting
from tests.tools.lint.sources import HEAD

PARAMETER = 'MODE: tl.constexpr = "ieee"'
KERNELS = f"""{HEAD}

@triton.jit
def helper(x, y):
    return tl.dot(x.to(tl.float32), y)


@triton.heuristics({{"N": lambda given: 16}})
@triton.jit
def kernel(
    a,
    c,
    N: tl.constexpr,  # size
):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    tl.store(c + at, helper(tl.load(a + at), tl.load(a + at)))
"""
HOST = """import torch
from kernels import kernel as square


def run(a):
    c = torch.empty_like(a)
    square[1,](a, c)
    return c
"""


def write(**files):
    for name, text in files.items():
        Path(f"{name}.py").write_text(text)


def read(*names):
    return [Path(f"{name}.py").read_text() for name in names]


def test_the_parameter_goes_up_through_each_call_to_a_launch_in_another_file(lint):
    write(kernels=KERNELS, host=HOST)
    assert lint("--fix-findings", "--precision", "MODE") == (
        0,
        "",
        "2 files checked, 1 call fixed, 0 findings\n",
    )
    assert read("kernels", "host") == [
        KERNELS.replace("(x, y):", f"(x, y, {PARAMETER}):")
        .replace("float32), y)", "float32), y, input_precision=MODE)")
        .replace("# size\n", f"# size\n    {PARAMETER},\n")
        .replace("at)))", "at), MODE=MODE))"),
        HOST.replace("(a, c)", '(a, c, MODE="ieee")'),
    ]


def test_after_fix_the_kernel_runs_and_follows_pytorchs_setting(lint, emulating, monkeypatch):
    emulating("sm_90")
    write(threaded=KERNELS, host=HOST.replace("kernels", "threaded"))
    assert lint("--fix", "--precision", "MODE").status == 0
    monkeypatch.syspath_prepend(".")
    run, a = runpy.run_path("host.py")["run"], torch.randn(16, 16)
    assert_matmul_close(run(a), a, a, precision="ieee", target="sm_90")
    with setting("high"):
        assert_matmul_close(run(a), a, a, precision="tf32rn", target="sm_90")


ONE = f"{HEAD}@triton.jit\ndef k(x): return tl.dot(x / x, x)\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("k[g](*x, **more)", 'k[g](*x, **more, MODE="ieee")'),
        ("def f(MODE): k[g](x)", "def f(MODE): k[g](x, MODE=MODE)"),
        ("def f():\n k[g](x)\n MODE = 1", 'def f():\n k[g](x, MODE="ieee")\n MODE = 1'),
        ("MODE = 'bf16x3'\nk[g](x)", "MODE = 'bf16x3'\nk[g](x, MODE=MODE)"),
        ("wrap_triton(k)[g](x), k.cache", 'wrap_triton(k)[g](x, MODE="ieee"), k.cache'),
        ("t = autotune(c)(k)\nt.run(x, grid=g)", 't = autotune(c)(k)\nt.run(x, grid=g, MODE="ieee")'),
        ("class C:\n own = k\n def f(self): self.own[g]()", 'self.own[g](MODE="ieee")'),
        (
            "@triton.jit\ndef j(x): pass\n(j if a else k)[g](x)",
            f"j(x, {PARAMETER}): pass\n(j if a else k)[g](x, M",
        ),
        ("def f(k): k[g](x)\nk[g](x)", 'def f(k): k[g](x)\nk[g](x, MODE="ieee")'),
    ],
)
def test_each_kind_of_launch_gets_it(lint, before, after):
    write(it=ONE + before)
    assert lint("--fix-findings", "--precision", "MODE").status == 0
    assert after in read("it")[0]
    assert f"def k(x, {PARAMETER}): return tl.dot(x / x, x, input_precision=MODE)" in read("it")[0]


@pytest.mark.parametrize("definition", ["MODE = tl.constexpr('ieee')", "from elsewhere import MODE"])
def test_a_constant_that_the_kernel_can_read_needs_no_parameter(lint, definition):
    write(it=ONE + definition)
    assert lint("--fix-findings", "--precision", "MODE").status == 0
    assert "def k(x): return tl.dot(x / x, x, input_precision=MODE)" in read("it")[0]


@pytest.mark.parametrize("flag", ["--fix", "--fix-findings"])
@pytest.mark.parametrize(
    ("text", "precision", "words"),
    [
        (ONE, "MODE", "no launch or call of k is in the files"),
        (f"{ONE}MODE = 'ieee'", "MODE", "no launch or call of k is in the files"),
        (f"{ONE}k[g](x)\ndef f(): start(k)", "MODE", "from f in it.py: the kernel is handed on"),
        (f"{ONE}k.warmup(x, grid=g)", "MODE", "the kernel is handed on"),
        (f"{ONE}done = k[g](x)\ndone[g](x)", "MODE", "the kernel is handed on"),
        (f"{ONE}(k if a else other)[g](x)", "MODE", "that call can go to something else"),
        (f"{ONE}def f(MODE=None): k[g](x)", "MODE", "its precision may be None"),
        (f"{ONE}k[g](x)".replace("k(x)", "k(x, *rest)"), "MODE", "k takes * or **"),
        (f"{ONE}k[g](x)".replace("@triton.jit\n", ""), "MODE", "in no @triton.jit function"),
        (f"{ONE}k[g](x)".replace("return", "\n if x: MODE = 1\n return"), "MODE", "not on every way"),
        (f"{ONE}k[g](x)", "settings.MODE", "settings is not a tl.constexpr here"),
    ],
)
def test_a_call_that_cannot_have_it_is_left_with_the_reason(lint, flag, text, precision, words):
    write(it=text)
    result = lint(flag, "--precision", precision)
    assert (result.status, read("it")) == (1, [text])
    assert words in result.err


def test_a_call_that_is_left_fails_the_run_though_it_is_no_finding(lint):
    write(it=ONE.replace("x / x", "x"))
    assert (lint().status, lint("--fix", "--precision", "MODE").status) == (0, 1)


@pytest.mark.parametrize("value", ["hf32", "IEEE"])
def test_a_precision_that_tl_dot_refuses_is_seen_in_another_file(lint, value):
    helper = f"{HEAD}@triton.jit\ndef k(x, P: tl.constexpr): return tl.dot(x, x, input_precision=P)\n"
    write(it=helper, host=f"import it\nOWN = {value!r}\ndef f(x): it.k[g](x, P=OWN)")
    result = lint("--fix")
    assert (result.status, read("it")) == (1, [helper])
    assert f"it.py:4:35: note: not fixed: tl_dot has no precision {value!r}" in result.err


@pytest.mark.parametrize("fault", ["read-only", "second write"])
def test_files_that_need_each_other_change_together_or_not_at_all(lint, monkeypatch, fault):
    def replace(draft, real, original=os.replace):
        if real.name == "kernels.py":
            raise OSError(28, "No space left")
        original(draft, real)

    write(kernels=KERNELS, host=HOST, alone=f"{ONE}k[g](x)")
    if fault == "read-only":
        os.chmod("kernels.py", 0o444)
    else:
        monkeypatch.setattr(os, "replace", replace)
    result = lint("--fix", "--precision", "MODE")
    assert (result.status, read("kernels", "host"), len(os.listdir())) == (1, [KERNELS, HOST], 3)
    assert "host.py:1:1: error: is not fixed: it must change together with kernels.py" in result.err
    assert "k[g](x, MODE=current_level())" in read("alone")[0]
