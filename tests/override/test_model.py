import os
from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch

import dotwise

MODEL = os.environ.get("DOTWISE_TEST_MODEL")


@pytest.mark.skipif(not MODEL, reason="set DOTWISE_TEST_MODEL to a GPT-2 checkpoint, which is downloaded")
@torch.no_grad()
def test_a_pretrained_model_gives_the_same_tokens_and_logits_as_near_to_float64s(cpu, taken):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    prompt = AutoTokenizer.from_pretrained(MODEL)(
        "A matrix product adds up many terms, and", return_tensors="pt"
    )
    tokens, logits = [], []
    for context in (nullcontext(), dotwise.enabled("fp16x3")):
        with context:
            tokens.append(model.generate(**prompt, max_new_tokens=4, do_sample=False))
            logits.append(model(tokens[0]).logits)
    exact = deepcopy(model).double()(tokens[0]).logits
    assert taken
    assert torch.equal(*tokens)
    assert (logits[1] - exact).norm() <= 1.5 * (logits[0] - exact).norm()
