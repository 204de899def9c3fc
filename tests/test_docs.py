import inspect
import re
import runpy
import shlex
from collections import OrderedDict
from importlib import import_module
from pathlib import Path

import pytest
import torch

import dotwise
from dotwise.cli import COMMANDS
from dotwise.cli.options import Parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_table_is_what_the_measurements_give():
    script = runpy.run_path(str(ROOT / "scripts" / "doc_tables.py"))
    text = script["PAGE"].read_text(encoding="utf-8")
    assert script["filled"](script["read_runs"]()) == text
    assert sorted(re.findall(r"<!-- table: (\w+)", text)) == sorted(script["TABLES"])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda page: page.name)
def test_a_pages_snippets_run_one_after_the_other(page, tmp_path):
    if "import torch, triton" in (code := "\n".join(blocks(page, "python"))):
        pytest.importorskip("triton", minversion="3.6")
    # Triton reads a kernel's source from its file.
    (script := tmp_path / "snippets.py").write_text(code, encoding="utf-8")
    readers = dict(zip(["a", "b", "x", "weight", "batch"], torch.randn(5, 64, 64), strict=True))
    readers |= dict(zip("qkv", torch.randn(3, 1, 2, 32, 16), strict=True))
    model = torch.nn.Sequential(OrderedDict(lm_head=torch.nn.Linear(64, 64)))
    readers |= {"model": model, "torch": torch, "dotwise": dotwise}
    with dotwise.enabled():
        names = runpy.run_path(str(script), readers)
    for test in (names[x] for x in names if x.startswith("test_")):
        test("tf32")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_command_accepts_every_call_that_a_page_shows(page):
    shown = re.findall(r"^(?:\$ )?dotwise (.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    shown += re.findall(r"^\$ dotwise (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    for name, *arguments in (shlex.split(each, comments=True) for each in shown):
        assert import_module(f"dotwise.cli.{name}").parse(Parser(name, COMMANDS[name]), arguments)


def test_the_reference_gives_each_functions_parameters():
    pytest.importorskip("triton", minversion="3.6")
    listed = re.findall(
        r"^\| `dotwise\.([\w.]+)\((.*?)\)` \|", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE
    )
    assert {name for name, _ in listed} >= {x for x in dotwise.__all__ if callable(getattr(dotwise, x))}
    for name, parameters in listed:
        *modules, last = name.split(".")
        function = getattr(import_module(".".join(["dotwise", *modules])), last)
        real = inspect.signature(getattr(function, "fn", function)).parameters
        assert re.findall(r"(?:^|, )(\w+)", parameters) == list(real), name
