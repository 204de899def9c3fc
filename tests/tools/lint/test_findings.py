"""`--fix-findings` and `--add-noqa`."""

from pathlib import Path

import pytest

from tests.tools.lint.sources import FLAGGED, HEAD, SAVED, kernel

FILE = Path("it.py")
OTHERS = "tl.dot(a, b), tl.dot(h, h), tl.dot(f, f, allow_tf32=False)\ntl.dot(f, f)  # noqa: DW001\n"


@pytest.mark.parametrize(("flags", "name"), [((), "ieee"), (("--precision", "bf16x6"), "bf16x6")])
def test_only_what_is_reported_changes_and_stays_a_plain_dot(lint, flags, name):
    FILE.write_text(kernel(f"{OTHERS}tl.dot(f, other=f, acc=f)"))
    assert lint("--fix-findings", *flags).status == 0
    assert FILE.read_text() == kernel(f'{OTHERS}tl.dot(f, other=f, acc=f, input_precision="{name}")')


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a, b, f", 'a, b, f, input_precision="bf16x3"'),
        ("a, b, f, None, None, 32", 'a, b, f, max_num_imprecise_acc=32, input_precision="bf16x3"'),
        ("a, b, out_dtype=tl.float16", 'a, b, out_dtype=tl.float16, input_precision="bf16x3"'),
        ("a, b, allow_tf32=False", 'a, b, input_precision="ieee"'),
    ],
)
def test_strict_adds_its_findings_and_keeps_a_precision_that_was_meant(lint, before, after):
    FILE.write_text(kernel(f"tl.dot({before})"))
    assert lint("--fix-findings", "--strict", "--precision", "bf16x3").status == 0
    assert FILE.read_text() == kernel(f"tl.dot({after})")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("tl.dot(f, f, input_precision='tf32')", "it asks for TF32"),
        ("tl.dot(f, f, allow_tf32=N)", "it asks for TF32"),
        ("tl.dot(f, f, input_precision=P)", "its precision may be None"),
        ("tl.dot(*s)", "its arguments are unpacked"),
        ("run('x = tl.dot(a, b)')[0]", "it is not checked"),
    ],
)
def test_each_finding_that_is_left_has_a_note_at_its_new_place(lint, call, words):
    FILE.write_text(kernel(f"tl.dot(\n    f,\n    f,\n)\n{call}"))
    result = lint("--fix-findings", "--strict")
    assert (result.status, result.out.count("\n"), result.out[:9]) == (1, 1, "it.py:14:")
    assert result.err.startswith(f"{result.out.split()[0]} note: not fixed: {words}")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("tl.dot(f, f)", "tl.dot(f, f)  # noqa: DW001"),
        (
            "tl.dot(f, f), tl.dot(f, f, f, 'tf32')  ",
            "tl.dot(f, f), tl.dot(f, f, f, 'tf32')  # noqa: DW001, DW002",
        ),
        ("tl.dot(f, f)  # why", "tl.dot(f, f)  # why  # noqa: DW001"),
        (
            "tl.dot(f, f), '# noqa: E1'  # noqa:E501 long",
            "tl.dot(f, f), '# noqa: E1'  # noqa:E501, DW001 long",
        ),
        ("tl.dot(\n    f, f)", "tl.dot(  # noqa: DW001\n    f, f)"),
        ("x = tl.dot(f, f) + \\\n    f", "x = tl.dot(f, f) + \\\n    f  # noqa: DW001"),
        ("s = '''\nx = tl.dot(a, b)\n'''", "s = '''\nx = tl.dot(a, b)\n'''  # noqa: DW005"),
    ],
)
def test_a_comment_goes_where_ruff_puts_it(lint, before, after):
    FILE.write_text(kernel(before))
    assert lint("--add-noqa").status == 0
    assert (FILE.read_text(), lint().status) == (kernel(after), 0)
    assert lint("--add-noqa").err == "1 file checked, 0 findings silenced, 0 findings\n"


@pytest.mark.parametrize("saved", SAVED)
def test_comments_keep_the_encoding_and_the_line_ends(lint, saved):
    before, after = (kernel(f"'é', {FLAGGED}{end}", f"# first\n{HEAD}") for end in ("", "  # noqa: DW001"))
    FILE.write_bytes(SAVED[saved](before))
    assert (lint("--add-noqa", "--diff").status, FILE.read_bytes()) == (1, SAVED[saved](before))
    assert (lint("--add-noqa").status, FILE.read_bytes()) == (0, SAVED[saved](after))
