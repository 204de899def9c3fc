"""What to do about each thing that a report finds to be coarser than float32.

A culprit is the library or the kind of dot that has run a call with more than float32's error. A `Request`
holds the options of one run.
"""

from dotwise.numerics.schemes import is_float32
from dotwise.ops import names
from dotwise.tools.run.request import Request

_ENABLE = 'call dotwise.enable("highest"), or run with --precision highest'
_TAKEN_AS = {
    names.CUBLAS: "matmul",
    names.CUDNN_CONVOLUTION: "convolution",
    names.CUDNN_RECURRENT: "recurrent",
    names.FLEX_ATTENTION: "attention",
    names.BARE_DOT: "kernels",
}
"""The name in `ops=` that takes each culprit's calls."""


def advice_for(request: Request, what: str) -> str:
    """Return the advice for a culprit such as cuDNN, given what the run has asked for already."""
    if what == names.TL_DOT:
        return 'pass it "highest", or dotwise.current_level()'
    if not is_float32(request.precision):
        return _ENABLE
    if what in _TAKEN_AS and request.ops is not None and _TAKEN_AS[what] not in request.ops:
        return f'add "{_TAKEN_AS[what]}" to ops'
    return "remove the program's own enable, enabled, disable or assign that holds there"
