"""Kernels to lint, and the ways in which users save a file."""

from textwrap import indent

from dotwise.tools.lint.rules import check_lines
from dotwise.tools.lint.source import parse_source

HEAD = "import triton\nimport triton.language as tl\n"
FLAGGED = "tl.dot(a.to(tl.float32), b)"


def kernel(body, head=HEAD):
    """`a` and `b` are as the caller's tensors, `f` is float32 and `h` float16."""
    return f"""{head}

@triton.jit
def kernel(p, q, s, N: tl.constexpr, P: tl.constexpr = None):
    a, b = tl.load(p), tl.load(q)
    f, h = a.to(tl.float32), b.to(tl.float16)
{indent(body, "    ")}
"""


def codes(text, strict=True):
    return [each.code for _, each in check_lines("it.py", parse_source(text.encode()), strict)[0]]


SAVED = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "latin-1": lambda text: text.replace("# first", "# coding: latin-1").encode("latin-1"),
    "no-last-newline": lambda text: text.rstrip().encode(),
}
