"""The record of recurrent layers. They are met above autograd, since cuDNN's two passes belong together."""

from functools import partial

from torch import Tensor

from dotwise.ops.base import Composite, Operator
from dotwise.ops.recurrent.cost import count
from dotwise.ops.recurrent.float64 import take
from dotwise.runtime.settings import recurrent_setting
from dotwise.runtime.signature import PLAIN

_NAMES = [f"{kind}.{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]


def _is_left(x: Tensor, *_: object) -> bool:
    """Return True for any eager call, since none is taken for speed while cuDNN's setting will do."""
    return type(x) in PLAIN


OPERATOR = Operator(
    "recurrent",
    counted={"_cudnn_rnn": partial(count, 1), "_cudnn_rnn_backward": partial(count, 2)},
    composites={name: Composite(partial(take, name), _is_left, lambda *_, **__: None) for name in _NAMES},
    setting=recurrent_setting,
    only_for_accuracy=True,
)
