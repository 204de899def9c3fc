import json
from typing import NamedTuple

import pytest

from dotwise.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def findings(self):
        return json.loads(self.out)


@pytest.fixture
def lint(tmp_path, monkeypatch, capfdbinary):
    """Runs the command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["lint", *arguments])
        return Result(
            stop.value.code, *(each.decode(errors="surrogateescape") for each in capfdbinary.readouterr())
        )

    return run
