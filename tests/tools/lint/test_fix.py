"""`--fix` and `--diff`."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.tools.lint.sources import HEAD, SAVED, kernel

FILE = Path("it.py")
IMPORT = "from dotwise.language import tl_dot\n"
STATED, FIXED = 'tl.dot(f, f, input_precision="tf32")', 'tl_dot(f, f, input_precision="tf32")'


@pytest.fixture
def fix(lint):
    def run(text, *arguments):
        FILE.write_bytes(text if isinstance(text, bytes) else text.encode())
        result = lint("--fix", *arguments)
        once = FILE.read_bytes()
        assert "0 calls fixed" in lint("--fix", *arguments).err
        assert FILE.read_bytes() == once
        return once if isinstance(text, bytes) else once.decode(), result

    return run


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (STATED, FIXED),
        ('tl.dot(a, b, f, "ieee")', 'tl_dot(a, b, acc=f, input_precision="ieee")'),
        ("tl.dot(a, b, f, input_precision = N)  # why", "tl_dot(a, b, acc=f, input_precision = N)  # why"),
        ("tl.dot(a, b, allow_tf32=False)", 'tl_dot(a, b, input_precision="ieee")'),
        ("tl.dot(a, b, f, None, True)", 'tl_dot(a, b, acc=f, input_precision="tf32")'),
        ("tl.dot(a, b, allow_tf32=not N)", 'tl_dot(a, b, input_precision="tf32" if not N else "ieee")'),
        (
            "tl.dot(a, b, allow_tf32=s if N else 0)",
            'tl_dot(a, b, input_precision="tf32" if (s if N else 0) else "ieee")',
        ),
        ("tl.dot(input=a, other=b, input_precision='IEEE')", 'tl_dot(a=a, b=b, input_precision="ieee")'),
        (
            "tl.dot(a, b, out_dtype=tl.float32, input_precision=N)",
            "tl_dot(a, b, out_dtype=tl.float32, input_precision=N)",
        ),
        (
            f"'é', tl.dot({STATED}.T, b, None, N).T",
            f"'é', tl_dot({FIXED}.T, b, acc=None, input_precision=N).T",
        ),
        ("tl.dot(a, b, input_precision=N, allow_tf32=None)", "tl_dot(a, b, input_precision=N)"),
        (
            "tl.dot(\n    a,\n    b,  # one\n    input_precision=None,  # two\n    allow_tf32=False,\n)",
            'tl_dot(\n    a,\n    b,  # one\n    # two\n    input_precision="ieee",\n)',
        ),
    ],
)
def test_a_call_that_states_a_precision_is_rewritten(fix, before, after):
    text, result = fix(kernel(before), "--strict")
    assert text == kernel(after, HEAD + IMPORT)
    assert result.status == 0


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("tl.dot(f, f)", "tl_dot(f, f, input_precision=N)"),
        ("tl.dot(h, h, f)", "tl_dot(h, h, acc=f, input_precision=N)"),
        ("tl.dot(a, b, input_precision=None)", "tl_dot(a, b, input_precision=N)"),
        ("tl.dot(a,\n       b)", "tl_dot(a,\n       b,\n       input_precision=N)"),
        ("tl.dot(\n    a, b\n)", "tl_dot(\n    a, b, input_precision=N\n)"),
        ("tl.dot(\n    a,\n    b,  # why\n)", "tl_dot(\n    a,\n    b,  # why\n    input_precision=N,\n)"),
    ],
)
def test_a_bare_call_only_when_a_precision_is_given(fix, before, after):
    assert fix(kernel(before))[0] == kernel(before)
    assert fix(kernel(before), "--precision", "N")[0] == kernel(after, HEAD + IMPORT)


@pytest.mark.parametrize("given", ["ieee", '"ieee"', "'ieee'"])
def test_a_scheme_may_come_without_its_quotes_and_leaves_a_stated_one_be(fix, given):
    text, _ = fix(kernel(f"tl.dot(f, f), {STATED}"), "--precision", given)
    assert f'tl_dot(f, f, input_precision="ieee"), {FIXED}' in text


def test_a_comment_inside_the_name_stays(fix):
    text, _ = fix(kernel("(tl  # one\n .dot(  # two\n f, f, None, N))"))
    assert text.endswith("(tl_dot(  # one\n     # two\n     f, f, acc=None, input_precision=N))\n")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("tl.dot(h, h, out_dtype=tl.float16)", "its out_dtype may be float16"),
        ("tl.dot(a, b, out_dtype=s)", "its out_dtype may be float16"),
        ("tl.dot(h, h, h)", "its acc may be float16"),
        ("tl.dot(a, b, max_num_imprecise_acc=32)", "tl_dot has no max_num_imprecise_acc"),
        ("tl.dot(a, b, input_precision=P)", "its precision may be None"),
        ("tl.dot(a, b, input_precision='fast')", "tl_dot has no precision 'fast'"),
        ("tl.dot(*s)", "its arguments are unpacked"),
        ("tl.dot(a, b, trans_b=True)", "these are not the arguments"),
        (f"{STATED}  # noqa: DW002", "0 calls fixed"),
    ],
)
def test_what_tl_dot_would_change_is_left_with_a_note(fix, call, words):
    text, result = fix(kernel(call), "--precision", "N")
    assert text == kernel(call)
    assert words in result.err


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f'"""Doc."""\n{HEAD}import os\n\nX = 1\n', f'"""Doc."""\n{HEAD}import os\n{IMPORT}\nX = 1\n'),
        (IMPORT + HEAD, IMPORT + HEAD),
        (
            "try:\n    import triton.language as tl\nexcept OSError:\n    pass\n",
            f"try:\n    import triton.language as tl\n    {IMPORT}except OSError:\n    pass\n",
        ),
        (
            "def load():\n    global tl\n    import triton.language as tl\n",
            f"def load():\n    global tl\n    import triton.language as tl\n    global tl_dot\n    {IMPORT}",
        ),
        ("tl = import_module('triton.language')\n", f"tl = import_module('triton.language')\n{IMPORT}"),
        ("if X: import triton.language as tl\n", f"if X: import triton.language as tl; {IMPORT}"),
    ],
)
def test_the_import_goes_where_tritons_is_and_only_once(fix, before, after):
    assert fix(kernel(f"{STATED}, {STATED}", before))[0] == kernel(f"{FIXED}, {FIXED}", after)


def test_a_tl_dot_of_the_files_own_is_not_shadowed(fix):
    own = "def tl_dot(): pass\n"
    expected = kernel(f"dotwise_{FIXED}", f"{HEAD}{IMPORT.rstrip()} as dotwise_tl_dot\n{own}")
    assert fix(kernel(STATED, HEAD + own))[0] == expected


@pytest.mark.parametrize("saved", SAVED)
def test_encoding_and_line_ends_are_kept(fix, saved):
    before = kernel("'é', tl.dot(\n    f,\n    f,\n)  # é", f"# first\n{HEAD}")
    after = kernel("'é', tl_dot(\n    f,\n    f,\n    input_precision=N,\n)  # é", f"# first\n{HEAD}{IMPORT}")
    assert fix(SAVED[saved](before), "--precision", "N")[0] == SAVED[saved](after)


@pytest.mark.parametrize("saved", ["clean", "bom-crlf", "no-last-newline"])
def test_a_diff_writes_nothing_and_applies_as_the_fix(lint, saved):
    FILE.write_bytes(SAVED[saved](kernel(STATED)))
    result = lint("--diff")
    assert (result.status, FILE.read_bytes()) == (1, SAVED[saved](kernel(STATED)))
    subprocess.run(["git", "apply", "-p0"], input=result.out.encode(), check=True)
    assert FILE.read_bytes() == SAVED[saved](kernel(FIXED, HEAD + IMPORT))
    assert lint("--diff")[:2] == (0, "")


@pytest.mark.parametrize("name", ["a b.py", "核.py", 'a\n+++ "b\x1b[2J\\.py'])
def test_a_name_in_a_diff_stays_text_and_still_applies(lint, name):
    Path(name).write_text(kernel(STATED))
    out = lint("--diff").out
    assert (out.splitlines()[2][:2], "\x1b" in out) == ("@@", False)
    subprocess.run(["git", "apply", "-p0"], input=out.encode(), check=True)
    assert FIXED in Path(name).read_text()


def test_a_link_and_the_mode_are_kept(lint):
    Path("real").write_text(kernel(STATED))
    os.chmod("real", 0o750)
    FILE.symlink_to("real")
    assert lint("--fix").status == 0
    assert FILE.is_symlink()
    assert (FIXED in Path("real").read_text(), os.stat("real").st_mode & 0o777) == (True, 0o750)


@pytest.mark.parametrize("fault", ["read-only", "No space left"])
def test_a_failed_write_leaves_the_file_whole_and_nothing_beside_it(lint, monkeypatch, fault):
    def full(*_):
        raise OSError(28, fault)

    FILE.write_text(kernel(STATED))
    FILE.chmod(0o444 if fault == "read-only" else 0o644)
    monkeypatch.setattr(os, "replace", full)
    result = lint("--fix")
    assert (result.status, FILE.read_text(), os.listdir()) == (1, kernel(STATED), ["it.py"])
    assert "is not fixed" in result.err
    assert fault in result.err
    assert "DW002" in result.out
