"""`dotwise lint` on files and folders."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dotwise.tools.lint import source
from dotwise.tools.lint.rules import MESSAGES
from tests.tools.lint.sources import FLAGGED, HEAD, SAVED, codes, kernel

TEXT = kernel(FLAGGED)


def write(name, text=TEXT):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def paths(result):
    return [each["path"] for each in result.findings]


def test_each_format_and_status(lint):
    write("it.py")
    message = MESSAGES["DW001"]
    assert lint("it.py") == (1, f"it.py:9:5: DW001 {message}\n", "1 file checked, 1 finding\n")
    assert lint("--format", "json").findings == [
        {"path": "it.py", "line": 9, "column": 5, "code": "DW001", "message": message}
    ]
    assert lint("--format=github").out.startswith(
        "::error title=dotwise (DW001),file=it.py,line=9,col=5::it.py:9:5"
    )
    write("it.py", kernel("tl.dot(a, b)"))
    assert lint("--format", "json")[:2] == (0, "[]\n")
    assert lint(".", "--strict", "it.py")[::2] == (1, "1 file checked, 1 finding\n")


def test_sarif_has_the_findings_and_the_files_that_were_not_checked(lint):
    write("a b/it.py")
    write("new.py", "def f[T: int = int, *Ts](x) $")
    log = lint("--format", "sarif").findings
    (run,), place = log["runs"], {"artifactLocation": {"uri": "a%20b/it.py"}}
    assert (log["version"], [each["id"] for each in run["tool"]["driver"]["rules"]]) == ("2.1.0", [*MESSAGES])
    assert run["results"] == [
        {
            "ruleId": "DW001",
            "level": "error",
            "message": {"text": MESSAGES["DW001"]},
            "locations": [{"physicalLocation": place | {"region": {"startLine": 9, "startColumn": 5}}}],
        }
    ]
    (invocation,) = run["invocations"]
    assert not invocation["executionSuccessful"]
    assert "not checked; newer syntax needs" in invocation["toolExecutionNotifications"][0]["message"]["text"]


def test_the_hook_runs_with_nothing_installed_and_spells_out_what_the_output_cannot_hold(tmp_path):
    if sys.version_info < (3, 11):
        pytest.skip("needs tomllib")
    write(tmp_path / "核.py")
    command = [sys.executable, "-S", Path(__file__).parents[3] / "scripts" / "lint"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, env={"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, done.stdout[:21]) == (1, rb"\u6838.py:9:5: DW001 ")


def test_a_files_name_stays_text(lint):
    write("a,b\n::c\x1b%.py")
    assert lint().out.startswith("a,b\\n::c\\x1b%.py:9:5: ")
    annotation = lint("--format", "github").out
    assert annotation.count("\n") == 1
    assert ",file=a%2Cb%0A%3A%3Ac\\x1b%25.py,line=9," in annotation


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_gives_the_same_findings_however_it_is_saved(lint, saved):
    write("it.py", SAVED[saved](f"# first\n\f\n{HEAD}x = 'é'; tl.dot(x / x, x)\ntl.dot(x / x, x)  # noqa\n"))
    assert [(each["line"], each["column"]) for each in lint("--format", "json").findings] == [(5, 10)]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"x = 1\ndef (", "bad.py:2:5: error: syntax error"),
        (b"x = '\xe9'\n\n\n", "bad.py:1:1: error: "),
        (b"\n\nx = '\xe9'", "is not Python source"),
        (b"# coding: nonsense", "unknown encoding"),
        (b"# coding: hex", "is not Python source"),
        (b"x\0", "null bytes"),
        (b"x = " + b"(" * 300 + b")" * 300, "too many nested parentheses"),
        (b"dot = " + b"x + " * 600 + b"x", "nested deeper than the limit of 500 levels"),
        (b"dot = " + b"-" * 50_000 + b"x", "nested deeper than the limit of 500 levels"),
        (b"#" * 60_001, "is larger than the limit"),
    ],
    ids=range(10),
)
def test_a_bad_file_gets_one_line_and_the_others_are_checked(lint, monkeypatch, data, words):
    monkeypatch.setattr(source, "MOST_BYTES", 60_000)
    write("bad.py", data)
    write("good.py")
    result = lint("--format", "json")
    assert (result.status, paths(result)) == (1, ["good.py"])
    assert words in result.err.splitlines()[0]
    assert len(result.err.splitlines()) == 2
    assert lint("bad.py").status == 1


def test_nesting_within_the_limit_is_traced(tmp_path):
    write(tmp_path / "it.py", kernel(f"tl.dot(f{' + a' * 450}, b)"))
    # Under the frame evaluator that torch.compile can leave behind, Python 3.12 does not recurse that deep.
    command = [sys.executable, "-m", "dotwise", "lint"]
    assert "DW001" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout


def test_what_cannot_be_read_is_named(lint):
    write("good.py")
    os.symlink("gone", "link.py")
    os.mkfifo("pipe.py")
    assert lint().err.startswith("link.py:1:1: error: cannot be read: No such file")
    result = lint("missing.py", "good.py", "--format", "json")
    assert (result.status, paths(result)) == (2, ["good.py"])


def test_the_source_is_never_run(lint):
    write("it.py", f"open('ran', 'w')\n{TEXT}")
    assert lint().status == 1
    assert not Path("ran").exists()


@pytest.mark.parametrize("table", ["[tool.dotwise]\nexclude", "[tool.dotwise.lint]\nextend-exclude"])
def test_excludes_are_read_from_the_nearest_pyproject_with_a_table_of_ours(lint, monkeypatch, table):
    write("pyproject.toml", SAVED["bom-crlf"](f'{table} = ["vendor/", "*_gen.py", "src/old/*"]'))
    write("src/pyproject.toml", "[project]\nname = 'dotwise-user'")
    names = [
        "src/it.py",
        "src/a_gen.py",
        "src/old/it.py",
        "src/vendor/deep/it.py",
        ".venv/it.py",
        "src/it.txt",
    ]
    for name in names:
        write(name)
    assert paths(lint("--format", "json")) == names[:1]
    assert paths(lint("--format", "json", *names[:4])) == sorted(names[:4])
    assert paths(lint("--format", "json", "--force-exclude", *names[:4])) == names[:1]
    monkeypatch.chdir("src")
    assert paths(lint("--format", "json")) == ["it.py"]


def test_what_git_ignores_is_left_alone_unless_it_is_named(lint):
    for folder in (".", "inner"):
        subprocess.run(["git", "init", "--quiet", folder], check=True)
        write(f"{folder}/.gitignore", "build/\n*_gen.py\n")
    ignored = ["build/it.py", "src/a b_gen.py", "inner/c_gen.py"]
    for name in (*ignored, "src/it.py", "src/tracked_gen.py"):
        write(name)
    subprocess.run(["git", "add", "--force", "src/tracked_gen.py"], check=True)
    assert paths(lint("--format", "json", "src", "build")) == [
        "build/it.py",
        "src/it.py",
        "src/tracked_gen.py",
    ]
    lint("--fix-findings", ".")
    assert [Path(name).read_text() == TEXT for name in (*ignored, "src/it.py")] == [True, True, True, False]


def test_nothing_is_changed_in_a_repository_where_git_cannot_be_asked(lint):
    write(".git", "gitdir: nowhere")
    write("it.py")
    status, _, err = lint("--fix-findings")
    assert (status, "cannot ask git" in err, Path("it.py").read_text(), lint().status) == (2, True, TEXT, 1)


def test_a_check_warns_once_if_git_cannot_be_asked(lint):
    for folder in (".", "inner"):
        write(f"{folder}/.git", "gitdir: nowhere")
        write(f"{folder}/it.py")
    found = lint("--format", "json")
    assert (paths(found), found.err.count("warning: cannot ask git")) == (["inner/it.py", "it.py"], 1)


def test_two_stars_in_an_exclude_stand_for_no_folder_too(lint):
    write("pyproject.toml", '[tool.dotwise.lint]\nexclude = ["**/gen", "src/**/old/**/x.py"]')
    for name in ("gen/x.py", "a/b/gen/x.py", "src/old/x.py", "src/a/old/x.py", "regen/x.py", "src/bold/x.py"):
        write(name)
    assert paths(lint("--format", "json")) == ["regen/x.py", "src/bold/x.py"]


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        (["--format", "xml"], "", "invalid choice: 'xml'"),
        (["--precision", "P"], "", "add --fix or --diff"),
        (["--fix", "--precision", "a b"], "", "is not Python; give one of highest, high, medium, ieee, "),
        (["--fix", "--precision", "fp16x3"], "", "is no precision of tl_dot"),
        (["--fix", "--precision", "'tf64'"], "", "is no precision of tl_dot"),
        (["--fix-findings", "--precision", "tf32rn"], "", "is no precision of tl.dot"),
        (["--fix-findings", "--add-noqa"], "", "not allowed with"),
        ([], "[tool.dotwise", "cannot read"),
        ([], "tool = 1 # dotwise", "pyproject.toml, tool must be a table"),
        ([], "[tool.dotwise]\nexclud = []", "has no setting 'exclud'; use exclude"),
        ([], "[tool.dotwise]\nexclude = 'x'", "must be a list of patterns"),
    ],
)
def test_a_wrong_call_is_one_line_and_changes_nothing(lint, arguments, settings, words):
    write("it.py")
    write("pyproject.toml", settings)
    status, out, err = lint(*arguments)
    assert (status, out, err.count("\n"), Path("it.py").read_text()) == (2, "", 1, TEXT)
    assert words in err


def test_lint_loads_nothing_heavy_and_gives_many_files_in_order(tmp_path):
    names = sorted(f"{number}.py" for number in range(40))
    for name in names:
        write(tmp_path / name)
    command = [sys.executable, "-X", "importtime", "-m", "dotwise", "lint"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert [line.partition(":")[0] for line in done.stdout.splitlines()] == names
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "dotwise.tools.lint.tracer" in loaded
    assert not loaded & {"torch", "triton", "numpy", "libcst", "rich"}


@pytest.mark.parametrize(
    "body",
    [
        lambda count: "".join(f"if N:\n    x{i} = tl.dot(f, b, None, P)\n" for i in range(count)),
        lambda count: "'é', tl.dot(f, b), " * count + "# noqa: DW002",
    ],
    ids=["branches", "one line"],
)
def test_the_work_grows_linearly(body):
    def seconds(count):
        text, start = kernel(body(count)), time.process_time()
        assert len(codes(text)) == count
        return time.process_time() - start

    # Growing with the square would make it 64 times.
    assert min(seconds(2000) for _ in range(2)) < 24 * min(seconds(250) for _ in range(3))


def test_the_docs_ruff_settings_ban_tl_dot(tmp_path):
    pytest.importorskip("ruff")
    page = (Path(__file__).parents[3] / "docs" / "auditing.md").read_text(encoding="utf-8")
    write(tmp_path / "pyproject.toml", page.split("```toml")[-1].partition("```")[0])
    write(tmp_path / "it.py")
    done = subprocess.run(
        [sys.executable, "-m", "ruff", "check"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "TID251" in done.stdout


def test_the_summary_counts_the_callers_dots_and_strict_is_a_setting_of_each_project(lint):
    for name in ("plain/it.py", "strict/inner/it.py"):
        write(name, kernel("tl.dot(a, b)"))
    summary = "2 files checked, 0 findings; --strict lists 2 dots in TF32 if the caller passes float32\n"
    assert lint() == (0, "", summary)
    write("strict/pyproject.toml", "[tool.dotwise.lint]\nstrict = true")
    assert paths(lint("--format", "json")) == ["strict/inner/it.py"]
    assert lint("--fix-findings").status == 0
    assert ["ieee" in Path(name).read_text() for name in ("plain/it.py", "strict/inner/it.py")] == [
        False,
        True,
    ]
    write("strict/pyproject.toml", '[tool.dotwise.lint]\nstrict = "yes"')
    assert "strict must be true or false, not 'yes'" in lint().err


def test_a_fix_says_once_that_the_interpreter_refuses_its_precision(lint):
    write("a.py")
    write("b.py")
    result = lint("--fix-findings", "--precision", "bf16x6")
    assert (result.status, result.err.count('TRITON_INTERPRET=1 refuses "bf16x6"')) == (0, 1)


def test_a_level_is_a_precision_for_tl_dot_and_none_for_the_bare_dot(lint):
    write("it.py")
    assert lint("--fix-findings", "--precision", "highest").status == 2
    assert lint("--fix", "--precision", "highest").status == 0
    assert 'input_precision="highest"' in Path("it.py").read_text()
