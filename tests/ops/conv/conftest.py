import pytest

from dotwise.ops.conv import pipeline


@pytest.fixture
def taken(monkeypatch):
    """The step of each pass that has not been PyTorch's."""
    found, run = [], pipeline._run_step

    def record(route, number, given):
        found.append(route.steps[number])
        return run(route, number, given)

    monkeypatch.setattr(pipeline, "_run_step", record)
    return found
