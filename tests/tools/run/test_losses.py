"""`dotwise run` loses nothing of the program's, and its check can fail."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from dotwise.ops.gemm import call, reference
from dotwise.split import host
from tests.support import setting
from tests.tools.run.test_program import RUN

SAVING = """
import signal, sys, time
count = 0
def stop(*_):
    global count
    count += 1
signal.signal(int(sys.argv[1]), stop)
print("ready", flush=True)
while not count:
    time.sleep(0.01)
time.sleep(0.6)
print(count)
"""


@pytest.mark.parametrize("kill", [os.killpg, os.kill], ids=["group", "command"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGXCPU], ids=str)
def test_a_signal_reaches_the_program_once_and_the_report_follows(tmp_path, number, kill):
    """The command is held still while the program takes the first, since two signals at once would merge."""
    (tmp_path / "job.py").write_text(SAVING)
    command = [sys.executable, *RUN, "--output", "r.json", "job.py", str(int(number))]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job, which this suite may be, starts with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGSTOP)
        kill(process.pid, number)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.1)
        process.send_signal(signal.SIGCONT)
        assert process.communicate(timeout=60)[0] == "1\n"
    assert (process.returncode, (tmp_path / "r.json").exists()) == (0, True)


def test_the_report_names_the_program_and_none_of_its_arguments(python, tmp_path):
    outputs = ("--output", "r.json", "--output", "r.html")
    status, _, printed = python(*RUN, *outputs, "job.py", "--hf-token", "SECRET", source="")
    saved = [(tmp_path / name).read_text(encoding="utf-8") for name in outputs[1::2]]
    assert (status, json.loads(saved[0])["program"], "job.py" in saved[1]) == (0, ["job.py"], True)
    assert not any("SECRET" in each for each in (printed, *saved))


def test_an_output_keeps_its_mode_and_its_links(python, tmp_path):
    for name in ("private.json", "real.json", "first.json"):
        (tmp_path / name).touch(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    (tmp_path / "second.json").hardlink_to(tmp_path / "first.json")
    outputs = [f"--output={name}.json" for name in ("private", "link", "second")]
    assert python(*RUN, *outputs, "job.py", source="")[0] == 0
    assert (tmp_path / "link.json").is_symlink()
    for path in tmp_path.glob("*.json"):
        assert (json.loads(path.read_text())["version"], path.stat().st_mode & 0o777) == (1, 0o600)


def test_a_read_only_output_is_refused_before_the_program_runs(python, tmp_path):
    (tmp_path / "r.json").touch(0o444)
    status, out, errors = python(*RUN, "--output", "r.json", "job.py", source="print('ran')")
    assert (status, out, errors) == (2, "", "dotwise: cannot write 'r.json': it is read-only\n")


def test_an_output_that_cannot_be_written_fails_the_run_and_leaves_no_draft(python, tmp_path):
    status, _, errors = python(*RUN, "--output", "r.json", "job.py", source="import os; os.mkdir('r.json')")
    assert (status, errors.splitlines()[0]) == (1, "dotwise: cannot write r.json: Is a directory")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["job.py", "r.json"]


CHECKED = ("--precision", "fp16x3", "--check", "--output", "r.json", "job.py")


def saved(tmp_path):
    report = json.loads((tmp_path / "r.json").read_text())
    return report["check"], sum(row["calls"] for row in report["rows"])


def test_a_program_that_closes_every_descriptor_keeps_its_next_file(python, tmp_path):
    source = """
import os, torch
torch.eye(3) @ torch.eye(3)
os.closerange(3, 256)
with open("mine.txt", "w") as file:
    torch.eye(4) @ torch.eye(4)
    file.write("mine")
"""
    assert python(*RUN, *CHECKED, source=source)[0] == 0
    assert ((tmp_path / "mine.txt").read_text(), saved(tmp_path)) == ("mine", ("passed", 2))


def test_the_drop_in_starts_despite_a_broken_sitecustomize_and_a_cleared_environment(
    python, tmp_path, monkeypatch
):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("raise KeyError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    source = """
import os
os.environ.clear()
import torch
print((torch.tensor([[1 + 2.0**-12, 0]]) @ torch.ones(2, 1)).item())
"""
    status, out, errors = python(*RUN, "--precision", "tf32", "job.py", source=source)
    assert (status, out, "KeyError: 'broken'" in errors) == (0, "1.0\n", True)


def test_a_temporary_folder_that_is_cleaned_keeps_the_status_and_the_rows(python, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    source = """
import shutil, torch
torch.eye(3) @ torch.eye(3)
shutil.rmtree("temporary")
torch.eye(4) @ torch.eye(4)
raise SystemExit(7)
"""
    status, _, errors = python(*RUN, *CHECKED, source=source)
    assert (status, saved(tmp_path), "Traceback" in errors) == (7, ("failed", 2), False)
    assert "the temporary folder was cleaned" in errors


def test_a_check_of_nothing_fails(python, tmp_path):
    status, _, errors = python(*RUN, *CHECKED, source="")
    assert (status, saved(tmp_path), "FAILED: no call was routed" in errors) == (1, ("failed", 0), True)


@pytest.mark.parametrize("flag", ["highest", "medium"])
@pytest.mark.parametrize("dropped", [False, True])
def test_a_long_sum_without_its_low_products_fails_the_check(cpu, reporting, monkeypatch, flag, dropped):
    cut = host.cut
    monkeypatch.setattr(reference.host, "cut", lambda *x: [cut(*x)[0], cut(*x)[1] * (not dropped)])
    with setting(flag), reporting("fp16x3", check=True) as report:
        torch.randn(32, 4096) @ torch.randn(4096, 32)
    assert report().as_json()["check"] == ("failed" if dropped else "passed")


def test_a_check_that_runs_out_of_memory_on_any_call_fails(cpu, reporting, lenient, monkeypatch):
    judge = call.judge_product

    def judge_small(a, *rest):
        if len(a) > 3:
            raise torch.OutOfMemoryError
        return judge(a, *rest)

    monkeypatch.setattr(call, "judge_product", judge_small)
    with reporting("fp16x3", check=True) as report:
        torch.eye(3) @ torch.eye(3), torch.eye(4) @ torch.eye(4)
    assert (report().whole.checked, report().as_json()["check"]) == (1, "failed")
