import pytest

import dotwise
from dotwise.ops.gemm import aten
from tests.support import HAS_DROP_IN

collect_ignore_glob = [] if HAS_DROP_IN else ["test_*.py"]


@pytest.fixture(autouse=True)
def _off_afterwards():
    yield
    dotwise.disable()


@pytest.fixture
def taken(monkeypatch):
    """The operator and the scheme of each call that the drop-in has taken."""
    found, run = [], aten.Call.run

    def record(call, decision):
        found.append((call.operator, decision.route.scheme.name))
        return run(call, decision)

    monkeypatch.setattr(aten.Call, "run", record)
    return found
