import pytest

import dotwise
from dotwise.ops.gemm import aten


@pytest.fixture(autouse=True)
def _off_afterwards():
    yield
    dotwise.disable()


@pytest.fixture
def taken(monkeypatch):
    """The operator and the scheme of each call that the drop-in has taken."""
    found, run = [], aten.AtenProduct.run

    def record(call, route):
        found.append((call.operator, route.scheme.name))
        return run(call, route)

    monkeypatch.setattr(aten.AtenProduct, "run", record)
    return found
