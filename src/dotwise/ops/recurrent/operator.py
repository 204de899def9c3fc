"""The record that tells the drop-in and the tools how to take, count and try recurrent layers.

A `Composite` is an aten operator that is made of others, and that the drop-in takes whole, above autograd.
"""

from functools import partial

from dotwise.ops.base import Composite, Operator
from dotwise.ops.recurrent.baseline import count_cudnn_call
from dotwise.ops.recurrent.problem import GATES_OF_CELL
from dotwise.ops.recurrent.trials import trials
from dotwise.ops.recurrent.whole import is_small, on_a_gpu, take
from dotwise.runtime.settings import recurrent_setting

_NAMES = [f"{cell}.{form}" for cell in GATES_OF_CELL for form in ("input", "data")]
"""The aten operators, such as `lstm.input`. The form `data` takes a packed sequence."""

OPERATOR = Operator(
    "recurrent",
    # cuDNN's own calls are only counted, and its backward pass has twice the FLOPs.
    counted={"_cudnn_rnn": partial(count_cudnn_call, 1), "_cudnn_rnn_backward": partial(count_cudnn_call, 2)},
    composites={name: Composite(partial(take, name), is_small, partial(on_a_gpu, name)) for name in _NAMES},
    setting=recurrent_setting,
    trials=trials,
)
