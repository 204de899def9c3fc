"""The kernels compile for each target, and fit its shared memory."""

import pytest

pytest.importorskip("triton", minversion="3.6")

from tests.ops.recurrent.compiling import compile_steps, count_shuffles
from tests.support import on_oldest


@pytest.mark.parametrize(
    "case",
    [
        on_oldest(("sm_80", "lstm", 128, False, False)),
        on_oldest(("sm_90", "gru", 0, True, True)),
        ("sm_100", "gru", 0, True, False),
        ("gfx942", "rnn_relu", 0, False, False),
        ("sm_80", "lstm", 0, False, True),
    ],
    ids=str,
)
def test_the_steps_compile(compiler, case):
    assert compiler(compile_steps, *case)


@pytest.mark.parametrize("case", [on_oldest(("lstm", 64, False)), on_oldest(("gru", 128, True))], ids=str)
def test_each_thread_of_the_resident_kernel_adds_up_its_own_terms(compiler, case):
    """With the lanes along the terms, each of a thread's 32 or more results would take five shuffles."""
    assert compiler(count_shuffles, *case) < 32
