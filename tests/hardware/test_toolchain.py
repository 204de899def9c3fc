import subprocess
import sys
from types import SimpleNamespace

import pytest

from dotwise.hardware import NEWEST_TRITON, toolchain


@pytest.mark.parametrize(
    ("module", "words"), [(None, "none is installed"), (SimpleNamespace(__version__="3.2.0"), "not 3.2.0")]
)
def test_a_missing_or_old_triton_is_named(monkeypatch, module, words):
    monkeypatch.setitem(sys.modules, "triton", module)
    assert words in toolchain.triton_shortfall.__wrapped__()
    assert toolchain.table_version.__wrapped__() == NEWEST_TRITON


def test_importing_tl_dot_without_triton_says_which_is_needed():
    program = "import sys; sys.modules['triton'] = None; from dotwise.language import tl_dot"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ImportError: dotwise.language cannot be imported: the kernels need Triton 3.6" in errors
