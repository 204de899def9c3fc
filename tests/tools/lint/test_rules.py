"""Which code a dot gets."""

import pytest

from tests.tools.lint.sources import HEAD, codes, kernel

FLOAT32, UNPORTABLE, CALLERS, UNPINNED = "DW001", "DW002", "DW003", "DW004"


@pytest.mark.parametrize(
    ("head", "dot"),
    [
        ("import triton.language", "triton.language.dot"),
        ("import triton", "triton.language.core.dot"),
        ("import triton as t", "t.language.dot"),
        ("import triton.language as L", "L.dot"),
        ("from triton import language", "language.dot"),
        ("from triton.language import core as c", "c.dot"),
        ("from triton.language import dot as mm", "mm"),
        ("from triton.language.core import dot", "dot"),
        ("from triton.language import *", "dot"),
        ("import triton\nL = triton.language\nmm = L.dot", "mm"),
        ("try:\n    import triton.language as L\nexcept ImportError:\n    L = None", "L.dot"),
        ("from library.triton_utils import tl, triton", "tl.dot"),
        ("from .common import *", "tl.dot"),
        ("tl = None\ndef load():\n    global tl\n    import triton.language as tl", "tl.dot"),
        ("def load():\n    global L\n    import triton\n    L = triton.language", "L.dot"),
        ("L = pytest.importorskip('triton.language')", "L.dot"),
        ("", "tl.dot"),
    ],
)
def test_every_spelling_of_the_import_is_followed(head, dot):
    assert codes(f"{head}\n@jit\ndef kernel(a, b):\n    return {dot}(a / b, b)") == [FLOAT32]


@pytest.mark.parametrize(
    "text",
    [
        "import tensorly as tl\n@jit\ndef f(a): return tl.dot(a / a, a)",
        "from library import tl\ndef f(a): return tl.dot(a / a, a)",
        f"{HEAD}def f(tl, a): return tl.dot(a / a, a)",
        f"{HEAD}import numpy\ndef f(a): return numpy.dot(a / a, a), a.dot(a), 'tl.dot(a, a)'  # tl.dot(a, a)",
        f"{HEAD}from dotwise.language import tl_dot\ndef f(a): return tl_dot(a / a, a, 'tf32')",
        "from triton.language import dot\ndef dot(a, b): pass\ndef f(a): return dot(a / a, a)",
    ],
)
def test_other_dots_are_left_alone(text):
    assert codes(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "def f(a): return tl.dot(a / a, a)\nimport triton.language as tl",
        "def make():\n    import triton.language as tl\n    def f(a): return tl.dot(a / a, a)",
        f"{HEAD}class C:\n    tl = None\n    def f(self, a): return [tl.dot(a / a, a) for _ in a]",
        f"{HEAD}if X:\n    def f(a):\n        with a: print(x=lambda: tl.dot(a / a, a))",
        f"{HEAD}SUMS = tl.constexpr(tl.float32)\ndef f(a): return tl.dot(a.to(SUMS), a)",
    ],
)
def test_a_dot_is_found_in_any_scope(text):
    assert codes(text) == [FLOAT32]


TYPES = {
    FLOAT32: [
        *("f", "a.to(dtype=tl.float32)", "tl.cast(a, tl.float32)", "a.to(f.dtype)", "tl.zeros_like(f)"),
        *("tl.zeros((N, N), tl.float32)", "tl.full([N, N], 1, dtype=tl.float32)"),
        *(
            "tl.dot(h, h)",
            "tl.dot(h, h, f)",
            "a * f",
            "-(h + f)",
            "h / 2",
            "h.to(tl.bfloat16) * tl.arange(0, N)",
        ),
        *("tl.trans(f)", "f.T", "f.reshape(N, N).permute(1, 0)", "f[:, :, None]", "tl.split(f)[1]"),
        *("tl.exp(a)", "tl.math.exp2(a)", "tl.sum(f, 0)", "tl.max(h, 0)", "tl.maximum(a, 0.0)"),
        *("tl.where(a > 0, 1.0, 0.0)", "tl.where(s, f, 0)", "(a > 0) * 1.0", "f if N else h"),
    ],
    CALLERS: [
        *("a", "a.T * 2.0", "a * s", "a * N", "f.to(a.dtype)", "f.to(p.dtype.element_ty)", "f.to(P)"),
        *("tl.where(s, a, 0.0)", "unknown(f)", "a if N else h", "h * a"),
    ],
    None: [
        *("h", "f.to(tl.bfloat16)", "f.to(h.dtype)", "h * 0.5", "h * N", "h + h.T", "tl.where(s, h, 0.0)"),
        *("a.to(tl.int8)", "a.to(tl.float8e5)", "a.to(tl.float64) * f", "tl.dot(h, h, out_dtype=tl.float16)"),
    ],
}


@pytest.mark.parametrize(
    ("operand", "code"), [(each, code) for code, group in TYPES.items() for each in group]
)
def test_a_type_is_traced_to_either_operand(operand, code):
    for call in ("tl.dot(x, b)", "tl.dot(other=x, input=b)"):
        assert codes(kernel(f"x = {operand}\n{call}")) == [code] * bool(code)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("x = f\nx = h", None),
        ("x = h\nx += f", FLOAT32),
        ("x = h\nif N:\n    x = f", FLOAT32),
        ("x = f\nif N:\n    x = h", FLOAT32),
        ("x = f\nif N:\n    x = h\nelse:\n    x = h.T", None),
        ("x = h\nif N:\n    x = f\n    return", None),
        ("if N:\n    x = h\nelif P:\n    x = a\nelse:\n    x = h", CALLERS),
        ("x = h\nfor i in range(N):\n    x = f", FLOAT32),
        ("x = y = h\nfor i in tl.static_range(N):\n    x = y\n    y = f", FLOAT32),
        ("kind: tl.constexpr = tl.float16\nx = f.to(kind)", None),
        ("y, x = h, f", FLOAT32),
    ],
)
def test_a_type_is_traced_through_statements(body, code):
    assert codes(kernel(f"{body}\ntl.dot(x, b)")) == [code] * bool(code)


def test_one_operand_that_is_surely_narrow_settles_it():
    assert codes(kernel("tl.dot(f if N else h, h)")) == []


def test_types_pass_into_and_out_of_a_helper_in_the_same_file():
    helpers = "@triton.jit\ndef inner(x, y): return tl.dot(x, y), inner(x, y)\n"
    helpers += "@triton.jit\ndef narrow(x): return x.to(tl.float16)"
    assert codes(kernel("inner(y=f, x=a)\ntl.dot(narrow(f), b)") + helpers) == [FLOAT32]
    assert codes(kernel("inner(h, h)") + helpers) == [CALLERS]


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ('f, f, input_precision="ieee"', None),
        ('f, f, f, "bf16x3"', None),
        ("f, f, input_precision=N", None),
        ('f, f, input_precision="tf32" if N else "ieee"', UNPORTABLE),
        ("f, f, f, out_dtype=tl.float32", FLOAT32),
        ('f, f, input_precision="tf32"', UNPORTABLE),
        ('h, h, None, "TF32x3"', UNPORTABLE),
        ("f, f, allow_tf32=False", UNPINNED),
        ("a, b, None, None, True", UNPINNED),
        ("f, f, input_precision=None", UNPINNED),
        ("f, f, input_precision=P", UNPINNED),
        ("h, h, allow_tf32=False", None),
        ("*s", CALLERS),
    ],
)
def test_what_a_call_states(call, code):
    assert codes(kernel(f"tl.dot({call})")) == [code] * bool(code)
    assert codes(kernel(f"tl.dot({call})"), strict=False) == [code] * (code in (FLOAT32, UNPORTABLE))


@pytest.mark.parametrize(
    ("line", "silent"),
    [
        ("tl.dot(f, f)  # noqa", True),
        ("tl.dot(f, f)  #NOQA:E501,DW001 it is meant", True),
        ("x = (1,\n     2) + tl.dot(  # type: ignore  # noqa: DW001\n    f, f)", True),
        ("# dotwise: noqa: DW001\ntl.dot(f, f)", True),
        ("tl.dot(f, f)  # noqa: E501, DW002", False),
        ("tl.dot(f, f), '# noqa'", False),
        ("# noqa\ntl.dot(f, f)", False),
        ("'''\n# dotwise: noqa\n'''\ntl.dot(f, f)", False),
        ("tl.dot(f, f), '''  # noqa\n'''", False),
    ],
)
def test_noqa(line, silent):
    assert codes(kernel(line)) == [FLOAT32] * (not silent)


HELION = "import helion\nimport helion.language as hl\n"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"k = async_compile.triton('k', '''{kernel('tl.dot(f, f)')}''')", 1),
        (kernel("tl.dot(h, h)") + "code.write(f'{acc} += tl.dot({a}, {b})')", 1),
        (f"{HELION}@helion.kernel\ndef f(a, c):\n    return hl.dot(a, a), torch.addmm(c, a, a), a @ a", 3),
        (f"{HELION}def f(a): return hl.dot(a, a), a @ a", 1),
        (f"{HELION}@helion.kernel(dot_precision='ieee')\ndef f(a): return hl.dot(a, a)", 0),
        ("def f():\n    '''As in\n    x = tl.dot(a, b)'''\n    raise ValueError('use tl.dot(a, b)')", 0),
    ],
)
def test_what_cannot_be_checked_is_said(text, count):
    assert codes(text, strict=False) == ["DW005"] * count
