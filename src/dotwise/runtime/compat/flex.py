"""The places where FlexAttention's options are settled, and where Inductor writes its kernels.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from dotwise.runtime.compat.feature import Feature, do_nothing
from dotwise.runtime.compat.layers import FLEX_MODULE
from dotwise.runtime.imports import after_import

_TUNING = Feature("FlexAttention keeps PyTorch's slow float32 kernels")

Options = dict[str, Any]
Pass = Literal["forward", "backward", "decoding"]


def edit_options(edit: Callable[[Any, Options], Options]) -> None:
    """Pass each call's query and kernel options through a function, which Dynamo traces and guards."""
    after_import(FLEX_MODULE, partial(_edit_options, edit))


@_TUNING.or_else(do_nothing)
def _edit_options(edit: Callable[[Any, Options], Options], module: Any) -> None:
    """Pass every FlexAttention call's query and settled kernel options through `edit`."""
    apply = module._apply_kernel_options

    def apply_edited(query: Any, *rest: Any, **named: Any) -> Options:
        return edit(query, apply(query, *rest, **named))

    module._apply_kernel_options = apply_edited


def edit_kernels(
    tune: Callable[[Pass, Any, Options], Options | None], rewrite: Callable[[str, Options], str]
) -> None:
    """Let `tune` replace the options of a kernel, and `rewrite` its source.

    `tune` gets the kernel's pass, the result's layout and the options.
    """
    after_import("torch._inductor.kernel.flex.flex_attention", partial(_edit_kernels, tune, rewrite))


@_TUNING.or_else(do_nothing)
def _edit_kernels(tune: Callable, rewrite: Callable, module: Any) -> None:
    _edit_template(module.flex_attention_template, partial(tune, "forward"), rewrite)
    _edit_template(module.flex_attention_backward_template, partial(tune, "backward"), rewrite)
    decoding = sys.modules[module.create_flex_decoding_kernel.__module__].flex_decoding_template
    _edit_template(decoding, partial(tune, "decoding"), rewrite)


def _edit_template(template: Any, tune: Callable, rewrite: Callable) -> None:
    """Wrap one of Inductor's templates, so that its options pass through `tune` and its source through
    `rewrite`."""
    append, render = template.maybe_append_choice, template.template.render

    def append_tuned(choices: list[Any], **options: Any) -> Any:
        if (tuned := tune(options["layout"], options)) is None:
            return append(choices, **options)
        # `max-autotune` offers many tiles, which would all become this one.
        return None if choices else append(choices, **tuned)

    template.template.render = lambda **options: rewrite(render(**options), options)
    template.maybe_append_choice = append_tuned
