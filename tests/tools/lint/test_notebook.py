"""Jupyter notebooks."""

import json
from pathlib import Path

import pytest

from tests.tools.lint.sources import HEAD, SAVED

FILE = Path("it.ipynb")
KERNEL = "%%time\n@triton.jit\ndef k(x):\n    y = (x\n         % 2)\n    return tl.dot(x / y, x)  # é"
MAGICS = (
    "!pip install 'triton \\\n  torch\nif x:\n    %cd (\nfiles = !ls\ntl.dot?\npip install numpy\nawait x"
)


def notebook(*cells, lines=True, **layout):
    given = [{"cell_type": "markdown", "source": "x = tl.dot(a, b)"}]
    for each in cells:
        source = each.splitlines(True) if lines else each
        given.append({"cell_type": "code", "outputs": [{"source": "1e3", "n": 1.5}], "source": source})
    return (
        json.dumps({"cells": given, "nbformat": 4}, **layout or {"indent": 1, "ensure_ascii": False}) + "\n"
    )


@pytest.mark.parametrize("saved", ["clean", "bom-crlf"])
def test_a_finding_has_its_cell_and_names_come_from_the_cells_before(lint, saved):
    FILE.write_bytes(SAVED[saved](notebook(HEAD, MAGICS, "", "%%bash\nfor x in (", "  x = 1", KERNEL)))
    result = lint()
    assert result.out.startswith("it.ipynb:cell 7:6:12: DW001 ")
    assert (result.status, result.err) == (1, "1 file checked, 1 finding\n")
    assert {"cell": 7, "line": 6, "column": 12}.items() <= lint("--format", "json").findings[0].items()


def test_a_notebook_is_known_in_capitals_too(lint):
    Path("it.IPYNB").write_text(notebook(HEAD, KERNEL), encoding="utf-8")
    assert lint().out.startswith("it.IPYNB:cell 3:6:12: DW001 ")


def test_a_broken_cell_is_named_and_the_others_are_checked(lint):
    FILE.write_text(notebook(HEAD, "x = 1\ndef (", KERNEL), encoding="utf-8")
    result = lint()
    assert result.err.startswith("it.ipynb:cell 3:2:5: error: syntax error")
    assert result.out.startswith("it.ipynb:cell 4:6:12: DW001 ")


@pytest.mark.parametrize(
    "text", ["", "[]", '{"worksheets": []}', '{"cells": [{"cell_type": "code"}]}', KERNEL]
)
def test_what_is_no_notebook_is_an_error(lint, text):
    FILE.write_text(text, encoding="utf-8")
    status, _, err = lint()
    assert (status, err[:39]) == (1, "it.ipynb:1:1: error: is not a notebook:")


def test_a_dot_in_a_cell_for_another_program_is_not_passed(lint):
    FILE.write_text(notebook("%%bash\npython - <<END\nx = tl.dot(a, b)\nEND"))
    assert lint().out.startswith("it.ipynb:cell 2:3:1: DW005 not checked")
    assert lint("--add-noqa").status == 0
    assert FILE.read_text() == notebook("%%bash\npython - <<END\nx = tl.dot(a, b)  # noqa: DW005\nEND")


@pytest.mark.parametrize("layout", [{}, {"lines": False}, {"indent": None}, {"indent": "\t"}])
def test_a_fix_changes_its_cells_and_no_other_byte(lint, layout):
    FILE.write_bytes(SAVED["bom-crlf"](notebook(HEAD, MAGICS, KERNEL, "k[g](x)\n", HEAD, **layout)))
    assert lint("--fix", "--precision", "P").status == 0
    own = "from dotwise.language import tl_dot\n"
    fixed = KERNEL.replace("k(x)", 'k(x, P: tl.constexpr = "ieee")').replace("tl.dot", "tl_dot")
    cells = (
        f"{HEAD}from dotwise import current_level\n{own}",
        MAGICS,
        fixed.replace("y, x)", "y, x, input_precision=P)"),
        "k[g](x, P=current_level())\n",
        HEAD + own,
    )
    assert FILE.read_bytes() == SAVED["bom-crlf"](notebook(*cells, **layout))
