"""PyTorch's private names stand in one package, and losing one of them costs a single feature."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import dotwise

PACKAGE = Path(dotwise.__file__).parent
COMPAT = PACKAGE / "runtime" / "compat"


def private_names(tree):
    """Those that start from PyTorch, in an import or in a chain of attributes."""
    nodes = list(ast.walk(tree))
    imports = {"torch": "torch"} | {
        each.asname or each.name: each.name for x in nodes if isinstance(x, ast.Import) for each in x.names
    }
    for node in (x for x in nodes if isinstance(x, ast.ImportFrom)):
        imports |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    chains = (ast.unparse(x).partition(".") for x in nodes if isinstance(x, ast.Attribute))
    names = [*imports.values(), *(f"{imports.get(first)}.{rest}" for first, _, rest in chains)]
    return {
        name for name in names if name.startswith("torch.") and re.search(r"\._(?!_)", name.partition("(")[0])
    }


def test_pytorchs_private_names_stand_in_one_package():
    found = {path.parent for path in PACKAGE.rglob("*.py") if private_names(ast.parse(path.read_bytes()))}
    assert found == {COMPAT}


def test_none_of_them_is_reached_without_a_stand_in():
    statements = [each for path in COMPAT.glob("*.py") for each in ast.parse(path.read_bytes()).body]
    guarded = [
        x for x in statements if "or_else" in "".join(map(ast.unparse, getattr(x, "decorator_list", ())))
    ]
    bare = {name for each in statements if each not in guarded for name in private_names(each)}
    assert (bare, len(guarded) > 20) == ({"torch._C", "torch._C.__file__"}, True)


def bound_names():
    calls = (x for path in COMPAT.glob("*.py") for x in ast.walk(ast.parse(path.read_bytes())))
    return sorted({x.args[0].value for x in calls if getattr(getattr(x, "func", None), "attr", "") == "bind"})


WITHOUT_EACH = """
import json, os, pkgutil, sys, traceback, warnings, torch
from torch.nn import functional
os.environ.pop("DOTWISE_STRICT")
torch.set_num_threads(1)
find = pkgutil.resolve_name

def use_dotwise():
    import dotwise
    x = torch.full((1, 16, 16, 16), 1 + 2.0**-12, requires_grad=True)
    for _ in range(2):
        product = dotwise.matmul(x, x, precision="tf32")
        assert (product == 16).all() and (torch.autograd.grad(product.sum(), x)[0] == 32).all()
        assert torch.allclose(dotwise.linear(x[0, 0, 0], x[0, 0]), x[0, 0, 0] ** 2 * 16)
        with dotwise.enabled("fp16x1"):
            assert (x @ x == 16).all()
            out = functional.scaled_dot_product_attention(x, x, x) + functional.conv2d(x, x)
            out.sum().backward()
            assert torch.allclose(out, torch.tensor(4097.0), 1e-3)

for name in sys.argv[1:]:
    if os.fork():
        os.wait()
        continue
    if name.startswith("deleted "):
        owner, _, last = name.split()[1].rpartition(".")
        delattr(find(owner), last)
    else:
        pkgutil.resolve_name = lambda each: find(each + "_gone" * (each == name))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            use_dotwise()
            print(json.dumps([name, [str(each.message) for each in caught]]), flush=True)
        except Exception:
            print(name, traceback.format_exc(), file=sys.stderr, flush=True)
    os._exit(0)
"""
DELETED = [
    "torch._C._select_conv_backend",
    "torch._C._get_cudnn_benchmark",
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._fused_sdp_choice",
    "torch._prims_common.suggest_memory_format",
    "torch.library.Library._destroy",
]


def test_a_missing_name_costs_one_warning_at_most_and_no_result(cpu):
    names = [*bound_names(), *(f"deleted {each}" for each in DELETED)]
    done = subprocess.run([sys.executable, "-c", WITHOUT_EACH, *names], capture_output=True, text=True)
    found = dict(map(json.loads, done.stdout.splitlines()))
    assert list(found) == names, done.stderr
    assert {name: each for name, each in found.items() if len(each) > 1} == {}
    (warning,) = found["deleted torch._C._select_conv_backend"]
    assert "cannot find _select_conv_backend in PyTorch" in warning
    assert "convolutions are left to PyTorch" in warning
