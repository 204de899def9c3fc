"""`dotwise run`, beside Python itself."""

import json
import py_compile
import signal
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

from dotwise.cli import main

RUN = ("-m", "dotwise", "run")
NOTHING = "The program multiplied no matrices.\n"

SHOW = """import sys
print(sys.argv, sys.path, __name__, __file__, sys.modules["__main__"].__file__, sys.flags)
print(sorted(globals()), __cached__)
"""
PROGRAMS = {
    "arguments": SHOW + "print(input())",
    "status": "raise SystemExit(7)",
    "message": "import sys; sys.exit('gave up')",
    "traceback": "def f():\n    raise EOFError('[bold]x')\nf()",
    "syntax": "def f(:\n",
    "exit-handler": "import atexit, pickle\nclass A: pass\natexit.register(lambda: pickle.dumps(A()))",
    "bom-crlf": b"\xef\xbb\xbfif True:\r\n\tprint(ascii('\xc3\xa9'))\r\n",
    "coding-line": b"# coding: latin-1\nprint(ascii('\xe9'))\n",
    "interrupt": "import signal; signal.raise_signal(signal.SIGINT)",
    "killed": "import signal; signal.raise_signal(signal.SIGKILL)",
    "modules": "import sys; print(sorted(set(sys.modules) - {'sitecustomize'}))",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_script_runs_as_under_python_with_a_report_and_without(python, name):
    arguments = ("job.py", "--report", "-m", "--", "a b", "--help")
    status, output, errors = python("-b", *arguments, source=PROGRAMS[name])
    assert python("-b", *RUN, *arguments) == (status, output, errors)
    assert python("-b", *RUN, "--report", *arguments) == (status, output, errors + NOTHING)


def test_in_the_c_locale_a_script_has_pythons_own_flags(python, monkeypatch):
    monkeypatch.delenv("LC_ALL", raising=False)
    monkeypatch.setenv("LC_CTYPE", "C")
    assert python(*RUN, "job.py", source=SHOW) == python("job.py")


def test_a_module_and_a_compiled_file_run_as_under_python(python, tmp_path):
    assert python(*RUN, "-m", "job", "--check", source=SHOW) == python("-m", "job", "--check")
    py_compile.compile(tmp_path / "job.py", tmp_path / "job.pyc")
    assert python(*RUN, "job.pyc") == python("job.pyc")


def test_the_programs_own_modules_win_and_so_does_the_installations_sitecustomize(
    python, tmp_path, monkeypatch
):
    (site := tmp_path / "site").mkdir()
    for path in (tmp_path / "secrets.py", tmp_path / "json.py", site / "sitecustomize.py"):
        path.write_text("print(__name__)")
    (tmp_path / "job.py").write_text("import secrets, json")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    done = subprocess.run([sys.executable, *RUN, tmp_path / "job.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["sitecustomize", "sitecustomize", "secrets", "json"]


@pytest.mark.skipif(
    not any(distributions(name="dotwise")), reason="under -E, Python finds only an installed dotwise"
)
def test_the_drop_in_starts_when_the_program_imports_torch_even_under_a_launcher(python, monkeypatch):
    source = """
import sys
assert "torch" not in sys.modules
import torch
print((torch.tensor([[1 + 2.0**-12, 0]]) @ torch.ones(2, 1)).item())
"""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    launcher = Path(sys.executable).name
    assert python("-E", *RUN, "--precision", "tf32", launcher, "job.py", source=source) == (0, "1.0\n", "")


def test_ops_keeps_an_operator_out(python):
    source = "import torch; print((torch.tensor([[1 + 2.0**-12, 0]]) @ torch.ones(2, 1)).item())"
    status, out, report = python(
        *RUN, "--precision", "tf32", "--ops", "attention,linalg", "--report", "job.py", source=source
    )
    assert (status, float(out), "ops leaves this operator out" in report) == (0, 1 + 2.0**-12, True)


AWKWARD = """
import sys, threading, time, torch
class Log:
    def write(self, text): pass
    def flush(self): pass
sys.stderr = Log()
def later():
    time.sleep(0.5)
    torch.randn(8, 8) @ torch.randn(8, 8)
threading.Thread(target=later).start()
"""


def test_a_thread_that_is_never_joined_is_checked_and_the_programs_stderr_does_not_matter(python):
    status, _, report = python(*RUN, "--precision", "fp16x3", "--check", "job.py", source=AWKWARD)
    assert (status, " job.py:9 " in report, "1 of the routed calls, all within" in report) == (0, True, True)


def test_a_wrong_result_fails_the_check(python, tmp_path):
    fault = """
import torch
from dotwise.ops.gemm import reference
reference.multiply = lambda a, b, scheme, alpha: a @ b / 0
torch.randn(8, 8) @ torch.randn(8, 8)
"""
    options = ("--precision", "fp16x3", "--check", "--target", "sm_90", "--output", "r.json")
    status, _, report = python(*RUN, *options, "job.py", source=fault)
    assert (status, "FAILED: outside the error bound at 8x8x8 in job.py:5." in report) == (1, True)
    saved = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert (saved["check"], saved["rows"][0]["share_of_bound"] > 1) == ("failed", True)


@pytest.mark.parametrize("stubborn", [False, True])
def test_sigterm_reaches_the_program_and_saves_the_report(cpu, tmp_path, stubborn):
    (tmp_path / "job.py").write_text(f"""
import signal, time, torch
if {stubborn}:
    signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
for _ in range(3):
    torch.eye(3) @ torch.eye(3)
print("ready", flush=True)
time.sleep(300)
""")
    command = [sys.executable, *RUN, "--output", "r.json", "--output", "r.HTML", "job.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        if stubborn:
            assert process.stdout.readline() == "handled\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
            process.kill()
        # The pipe closes only once the program has ended too.
        process.communicate(timeout=60)
    assert process.returncode == -(signal.SIGKILL if stubborn else signal.SIGTERM)
    assert [row["calls"] for row in json.loads((tmp_path / "r.json").read_text())["rows"]] == [3]
    assert "3x3x3" in (tmp_path / "r.HTML").read_text(encoding="utf-8")


WORKERS = """
import multiprocessing, torch
def work(times):
    for _ in range(times):
        product = torch.tensor([[1 + 2.0**-12]]) @ torch.ones(1, 1)
    assert product == 1
if __name__ == "__main__":
    work(1)
    ways = {"fork": 10, "spawn": 100}
    workers = [multiprocessing.get_context(x).Process(target=work, args=(ways[x],)) for x in ways]
    for each in workers: each.start()
    for each in workers: each.join()
    raise SystemExit(sum(each.exitcode for each in workers))
"""


def test_processes_that_are_spawned_or_forked_are_covered_and_merged(python, tmp_path):
    status, _, report = python(*RUN, "--precision", "tf32", "--output", "r.json", "job.py", source=WORKERS)
    saved = json.loads((tmp_path / "r.json").read_text())
    assert (status, saved["processes"], [row["calls"] for row in saved["rows"]]) == (0, 3, [111])
    assert "3 processes are taken together." in report


def test_the_ranks_that_torchrun_starts_give_one_report(python):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")
    source = "import torch; torch.eye(3) @ torch.eye(3)"
    status, _, report = python(*torchrun, *RUN, "--report", "job.py", source=source)
    assert (status, report.count("Of the FLOPs"), report.count("2 processes are taken together")) == (0, 1, 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "name the program"),
        ("absent.py", "cannot read 'absent.py'"),
        ("-m absent.job", "no module named 'absent.job'"),
        ("--precision fp16x4 -m json", "unknown precision"),
        ("--ops matmul,conv -m json", "unknown operator 'conv'"),
        ("--target h100 -m json", "unknown target 'h100'; the gain can be predicted for sm_80, sm_90"),
        ("--target gfx942 -m json", "gains nothing on gfx942"),
        ("mine.ipynb", "is a notebook. Put `with dotwise.report() as found:` around its steps"),
        ("--output r.csv -m json", "end its name in .json or .html"),
        ("--output absent/r.json -m json", "cannot write 'absent/r.json'"),
    ],
)
def test_a_wrong_call_gets_one_line_and_status_2(capsys, arguments, words):
    with pytest.raises(SystemExit) as exit:
        main(["run", *arguments.split()])
    errors = capsys.readouterr().err
    assert (exit.value.code, errors.count("\n"), words in errors) == (2, 1, True)
