"""A pretrained model's operands of attention, and how many heads the guard flags."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

from dotwise.ops.attention.call import Attention
from dotwise.ops.attention.layout import describe_layout
from dotwise.ops.attention.operands import Operands, Saved, result_layouts

TEXT = Path(__file__).parents[3] / "docs" / "design.md"


def record(name, length):
    """Each layer's queries, keys, values and gradient of the output, as it learns to predict some prose."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="sdpa").eval()
    tokens = AutoTokenizer.from_pretrained(name)(
        TEXT.read_text(encoding="utf-8")[: 8 * length], return_tensors="pt"
    )
    layers, attend = [], torch.nn.functional.scaled_dot_product_attention

    def recording(*arguments, **options):
        layers.append(layer := [x.detach() for x in arguments[:3]])
        (out := attend(*arguments, **options)).register_hook(layer.append)
        return out

    with patch("torch.nn.functional.scaled_dot_product_attention", recording):
        model(tokens.input_ids[:, :length], labels=tokens.input_ids[:, :length]).loss.backward()
    return layers


def flagged_heads(query, key, value, grad):
    """Forward and backward, under a causal mask. The verdicts are made a result of each pass."""
    from dotwise.ops.attention.launches import Job
    from dotwise.runtime.pipeline import for_one_shape

    x, counts, saved = (
        Operands(query.contiguous(), key.contiguous(), value.contiguous(), causal=True),
        [],
        None,
    )
    for _ in range(2):
        call = Attention(x, saved)
        inputs = [*x[:3], query, query, *(saved[:3] if saved else ())]
        launches = Job(
            call.problem, describe_layout(call.problem, inputs, False), call.route("fp16x3").plan
        ).launches()
        scratch = dict(launches.scratch)
        length, dtype = scratch.pop("verdicts")
        launches = replace(
            launches, scratch=scratch, outputs=launches.outputs | {"verdicts": ((length,), dtype)}
        )
        *results, verdicts = for_one_shape(launches, query.get_device())(inputs, (x.factor, 1.0))
        counts.append(int(verdicts[1::3].sum()))
        if saved is None:
            out, lse = (
                y.view(shape) for y, (shape, _) in zip(results, result_layouts(x, None, False), strict=True)
            )
            saved = Saved(out, lse, grad.contiguous(), False)
    return counts
