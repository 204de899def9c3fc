"""The kernels compile for each target, and fit its shared memory."""

import pytest

pytest.importorskip("triton", minversion="3.6")

from tests.ops.linalg.compiling import compile_kernel
from tests.support import on_oldest


@pytest.mark.parametrize("target", [on_oldest("sm_90"), "sm_80", "sm_100", "gfx942"])
@pytest.mark.parametrize(
    ("job", "kernel"),
    [
        ("mirror", "copy"),
        ("gather", "copy"),
        ("upper", "substitute"),
        ("swap", "trace"),
        ("swap", "swap"),
        ("symmetric", "keep"),
        ("reflect", "reflect"),
        ("inner", "inner"),
    ],
)
def test_each_compiles(compiler, target, job, kernel):
    assert compiler(compile_kernel, target, job, kernel)
