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
    found, run = [], call.LinalgCall.run

    def record(self, route):
        if (result := run(self, route)) is not None:
            found.append((self.given.kind.name, route.scheme.name))
        return result

    monkeypatch.setattr(call.LinalgCall, "run", record)
    return found
