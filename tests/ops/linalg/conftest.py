import pytest

from dotwise.ops.linalg import call
from tests.support import on_gpu


@pytest.fixture(params=["cpu", on_gpu("kernels")])
def place(request):
    """As `device`, without the interpreter, which takes seconds for the smallest matrix that is routed."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def taken(monkeypatch):
    """What has been computed by us, and with which scheme."""
    found, compute = [], call.compute

    def record(steps, problem, *rest):
        found.append((problem.kind.value, steps.plan.scheme.name))
        compute(steps, problem, *rest)

    monkeypatch.setattr(call, "compute", record)
    return found
