"""The functions behind recurrent layers and FlexAttention, which a prediction must see whole.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from dotwise.runtime.compat.feature import Feature, do_nothing

_SEEING = Feature("a prediction counts recurrent layers and FlexAttention as their steps on this device")

FLEX_MODULE = "torch.nn.attention.flex_attention"

Wrapper = Callable[..., Any]
"""A function that is given the function that it stands in for, and then that function's arguments."""


@_SEEING.or_else(do_nothing)
def wrap_recurrent_layers(patches: ExitStack, wrapper: Wrapper) -> None:
    """Wrap each layer's function. The wrapper gets the function's name first."""
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        patches.enter_context(patch.object(torch._VF, name, partial(wrapper, name, getattr(torch, name))))


@_SEEING.or_else(do_nothing)
def wrap_flex_attention(patches: ExitStack, wrapper: Wrapper) -> None:
    """Run FlexAttention in plain operators, which have a backward pass on any device."""
    from torch._higher_order_ops.flex_attention import math_attention

    module = sys.modules[FLEX_MODULE]
    changes: dict[str, Any] = {
        "flex_attention_hop": partial(wrapper, math_attention),
        "_validate_device": do_nothing,
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,
        "_WARNINGS_SHOWN": {*module._WARNINGS_SHOWN, "flex_attention_performance", "flex_attention_debug"},
    }
    patches.enter_context(patch.multiple(module, **changes))
