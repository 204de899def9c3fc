"""`dotwise run`, beside Python itself."""

import re
import subprocess
import sys

import pytest

from dotwise.cli import main
from tests.support import DEVICE, HAS_DROP_IN

needs_drop_in = pytest.mark.skipif(not HAS_DROP_IN, reason="PyTorch is too old")

SHOW = "import sys; print(sys.argv, sys.path[0], __name__, __file__, sys.modules['__main__'].__file__)\n"


@pytest.fixture
def python(cpu, tmp_path):
    def run(*arguments, source=None):
        if source is not None:
            (tmp_path / "job.py").write_bytes(source if isinstance(source, bytes) else source.encode())
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, input=b"typed")
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run


RUN = ("-m", "dotwise", "run")
PROGRAMS = {
    "arguments": SHOW + "print(input())",
    "status": "raise SystemExit(7)",
    "message": "import sys; sys.exit('gave up')",
    "traceback": "def f():\n    raise EOFError('[bold]x')\nf()",
    "syntax": "def f(:\n",
    "exit-handler": "import atexit, pickle\nclass A: pass\natexit.register(lambda: pickle.dumps(A()))",
    "bom-crlf": b"\xef\xbb\xbfif True:\r\n\tprint(ascii('\xc3\xa9'))\r\n",
    "coding-line": b"# coding: latin-1\nprint(ascii('\xe9'))\n",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_script_runs_as_under_python(python, name):
    arguments = ("job.py", "--report", "-m", "--", "a b", "--help")
    assert python(*RUN, *arguments, source=PROGRAMS[name]) == python(*arguments)


def test_a_module_does_too(python):
    assert python(*RUN, "-m", "job", "--check", source=SHOW) == python("-m", "job", "--check")


@needs_drop_in
def test_the_drop_in_starts_when_the_program_imports_torch(python):
    source = """
import sys
assert "torch" not in sys.modules
import torch
print((torch.tensor([[1 + 2.0**-12, 0]]) @ torch.ones(2, 1)).item())
"""
    assert python(*RUN, "--precision", "tf32", "job.py", source=source) == (0, "1.0\n", "")


MODEL = f"""
import torch
from torch.nn import functional
x, weight = torch.randn(2, 64, 64, device="{DEVICE}").unbind()
for _ in range(5):
    x.clone().addmm_(x, weight, alpha=0.3)
x.double()[:32] @ weight.double()
x @ weight[0]
images = torch.randn(1, 4, 8, 8, device="{DEVICE}", requires_grad=True)
functional.conv2d(images, torch.randn(2, 4, 3, 3, device="{DEVICE}")).sum().backward()
functional.scaled_dot_product_attention(images, images, images).sum().backward()
"""


def row(report, shape):
    return re.split(
        r"\s{2,}", next(line for line in report.splitlines() if line.startswith(f" {shape} ")).strip()
    )[1:]


@needs_drop_in
def test_the_report_gives_calls_shares_routes_and_errors_even_after_an_exception(python):
    status, output, report = python(
        *RUN, "--precision", "fp16x3", "--check", "job.py", source=MODEL + "1 / 0"
    )
    assert (status, output, "ZeroDivisionError" in report) == (1, "", True)
    flops = {
        "routed": 5 * 2 * 64**3,
        "wide": 64**3,
        "vector": 2 * 64**2,
        "convolution": 2 * 2 * 72 * 36,
        "attention": 3.5 * 4 * 4 * 8**3,
    }
    shares = {name: f"{count / sum(flops.values()):.1%}" for name, count in flops.items()}
    calls, share, route, ours, theirs, *_ = row(report, "64x64x64")
    assert (calls, share, route) == ("5", shares["routed"], "fp16x3")
    assert 0 < float(ours) < float(theirs) < 64 * 2.0**-24
    assert row(report, "32x64x64") == [
        "1",
        shares["wide"],
        "PyTorch",
        "only float32 and complex64 are routed, and this is torch.float64",
    ]
    assert row(report, "64x1x64")[:3] == ["1", shares["vector"], "PyTorch"]
    assert row(report, "1x4x8x8 by 2x4x3x3") == ["2", shares["convolution"], "out of reach", "convolution"]
    assert row(report, "1x4x8x8 by 8 keys") == ["2", shares["attention"], "out of reach", "fused attention"]
    assert "3 of the routed calls, all within the bound" in report


@needs_drop_in
def test_a_wrong_result_fails_the_check(python):
    fault = """
import torch
from dotwise.ops.gemm import reference
reference.multiply = lambda a, b, scheme, alpha: a.bfloat16().float() @ b
torch.randn(8, 8) @ torch.randn(8, 8)
"""
    status, _, report = python(*RUN, "--precision", "fp16x3", "--check", "job.py", source=fault)
    assert (status, "FAILED: outside the error bound at 8x8x8" in report) == (1, True)


@needs_drop_in
def test_with_no_gpu_the_report_says_so(python, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, _, report = python(*RUN, "--report", "job.py", source="import torch; torch.eye(3) @ torch.eye(3)")
    assert (status, row(report, "3x3x3")) == (0, ["1", "100.0%", "PyTorch", "the tensors are on the CPU"])
    assert "PyTorch finds no CUDA or ROCm GPU" in report


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Missing argument"),
        ("absent.py", "cannot read 'absent.py'"),
        ("-m absent.job", "no module named 'absent.job'"),
        ("--precision fp16x4 -m json", "unknown precision"),
    ],
)
def test_a_wrong_call_gets_one_line_and_status_2(capsys, arguments, words):
    with pytest.raises(SystemExit) as exit:
        main(["run", *arguments.split()])
    errors = capsys.readouterr().err
    assert (exit.value.code, errors.count("\n"), words in errors) == (2, 1, True)
