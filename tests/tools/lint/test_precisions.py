"""A precision that has a name is followed to its values."""

from pathlib import Path

import pytest

from tests.tools.lint.sources import HEAD, codes, kernel

DOT = "tl.dot(f, f, input_precision=P)"
UNPORTABLE, UNPINNED = ["DW002"], ["DW004"]


def named(parameter="P: tl.constexpr", before="", after="", decorators=""):
    return f"""{HEAD}{before}
{decorators}@triton.jit
def kernel(f, {parameter}):
    {DOT}
{after}
"""


def each_way(value):
    return {
        "default": named(f"P: tl.constexpr = {value}"),
        "local": kernel(f"Q: tl.constexpr = {value}\nR = Q\n{DOT.replace('=P', '=R')}"),
        "condition": kernel(f"tl.dot(f, f, input_precision='ieee' if N else {value})"),
        "branch": kernel(f"if N:\n    P = {value}\nelse:\n    P = 'ieee'\n{DOT}"),
        "global": named("n", before=f"P = tl.constexpr({value})"),
        "later global": named("n", after=f"Q = tl.constexpr({value})\nP = tl.constexpr(Q.value)"),
        "launch": named(after=f"def run(x): kernel[1,](x, {value})"),
        "host's default": named(after=f"def run(x, p={value}): kernel[1,](x, P=p)"),
        "host's caller": named(after=f"def run(x, p): kernel[1,](x, P=p)\nrun(1, p={value})"),
        "helper": named(after=f"@triton.jit\ndef outer(x, Q: tl.constexpr = {value}): kernel(x, Q)"),
        "alias": named(after=f"launch = kernel[1,]\nlaunch(1, P={value})"),
        "unpacked": named(after=f"def run(x):\n    more = dict(P={value})\n    kernel[1,](x, **more)"),
        "handed on": named(after=f"start(kernel, {{'P': {value}}})"),
        "configuration": named(
            decorators=f"@autotune([Config({{'P': p}}) for p in ['ieee', {value}]], [])\n"
        ),
        "heuristic": named(decorators=f"@triton.heuristics({{'P': lambda given: {value}}})\n"),
        "function": named(before=f"def pick():\n    return {value}", after="kernel[1,](1, pick())"),
        "table": named(before=f"T = {{1: 'ieee', 2: {value}}}", after="kernel[1,](1, T[n])"),
        "environment": named("n", before=f"P = tl.constexpr(os.environ.get('MODE', {value}))"),
        "attribute": named(
            after=f"class C:\n  def a(self): self.p = {value}\n  def b(self): kernel(1, self.p)"
        ),
    }


@pytest.mark.parametrize("way", each_way(""))
def test_each_way_to_a_value_is_followed(way):
    assert codes(each_way("'tf32x3'")[way], strict=False) == UNPORTABLE
    assert codes(each_way("None")[way]) == UNPINNED
    assert codes(each_way("'bf16x6'")[way]) == []


@pytest.mark.parametrize(
    "text",
    [
        kernel(f"P = 'tf32'\nP = 'ieee'\n{DOT}"),
        kernel(f"if P is not None:\n    {DOT}"),
        kernel(f"if P is None:\n    P = 'ieee'\n{DOT}"),
        named(after="def run(p=None): kernel[1,](1, p or 'ieee')"),
        named(after="def run(p=None):\n    if not p:\n        raise TypeError\n    kernel[1,](1, p)"),
        named(before="P = 'tf32'", after="def other(P='tf32'): pass\nkernel[1,]('tf32', Q)"),
        named(after="x = x.next\nx.next = x.next.next\nkernel(1, x.next)"),
    ],
)
def test_a_value_that_cannot_reach_the_dot_is_no_finding(text):
    assert codes(text) == []


@pytest.mark.parametrize(
    ("choice", "guarded"),
    [
        ("P = 'tf32' if IS_TF32_SUPPORTED and fast else 'ieee'", True),
        ("P = 'ieee' if torch.version.hip is not None else 'tf32'", True),
        ("P = 'tf32' if target.backend == 'cuda' else 'ieee'", True),
        ("P = 'tf32'\nif is_hip():\n    P = 'ieee'", True),
        ("def pick():\n    if not is_cuda():\n        return 'ieee'\n    return 'tf32'\nP = pick()", True),
        ("P = 'tf32' if is_hip() else 'ieee'", False),
        ("P = 'tf32' if IS_NVIDIA or fast else 'ieee'", False),
        ("P = 'ieee' if IS_NPU else 'tf32'", False),
        ("P = 'ieee' if is_hip_cdna4() else 'tf32'", False),
        ("P = 'tf32' if x.is_cuda else 'ieee'", False),
        ("P = 'tf32' if torch.cuda.get_device_capability()[0] >= 8 else 'ieee'", False),
    ],
)
def test_tf32_behind_a_test_for_the_vendor_is_reported_only_when_strict(choice, guarded):
    text = named(before=choice, after="kernel[1,](1, P)")
    assert (codes(text, strict=False), codes(text)) == (UNPORTABLE * (not guarded), UNPORTABLE)


@pytest.mark.parametrize(
    "head",
    [
        "from library.settings import P",
        "from library import P",
        "from .settings import *",
        "from . import settings\nP = settings.P",
        "import library.settings\nP = library.settings.P",
    ],
)
def test_a_constant_is_followed_into_the_file_that_it_is_imported_from(lint, head):
    Path("library").mkdir()
    Path("library/__init__.py").write_text("from library.it import *\nfrom library.settings import P")
    Path("library/settings.py").write_text(f"{HEAD}P = tl.constexpr('tf32')")
    Path("library/it.py").write_text(named("n", before=head))
    assert [each["code"] for each in lint("--format", "json", "library/it.py").findings] == UNPORTABLE
