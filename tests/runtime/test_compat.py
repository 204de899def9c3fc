import ast
from pathlib import Path

import dotwise
from dotwise.runtime import compat


def private_names(path):
    """Those that start from PyTorch, in an import or in a chain of attributes."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    imports = {
        each.asname or each.name: each.name for x in nodes if isinstance(x, ast.Import) for each in x.names
    }
    for node in (x for x in nodes if isinstance(x, ast.ImportFrom)):
        imports |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    chains = (ast.unparse(x).partition(".") for x in nodes if isinstance(x, ast.Attribute))
    names = [*imports.values(), *(f"{imports.get(first)}.{rest}" for first, _, rest in chains)]
    return {name for name in names if name.startswith("torch.") and "._" in name.replace(".__version__", "")}


def test_pytorchs_private_names_stand_in_one_file():
    found = {path for path in Path(dotwise.__file__).parent.rglob("*.py") if private_names(path)}
    assert found == {Path(compat.__file__)}
