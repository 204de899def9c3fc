"""Give a pretrained bfloat16 language model a float32 head, and print its log-probabilities' error.

    python examples/float32_head.py

It needs `transformers`, and downloads the model. The exact values are those of a float64 head on the same
hidden states.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dotwise

TOKENS = 128


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a checkpoint, by name or folder")
    name, device = parser.parse_args().model, "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    text = AutoTokenizer.from_pretrained(name)(topics["while"], return_tensors="pt")
    tokens = text.input_ids[:, :TOKENS].to(device)

    before = model(tokens, output_hidden_states=True)
    dotwise.assign(model, {"lm_head": "highest"})
    after = model(tokens)

    exact = (before.hidden_states[-1].double() @ model.lm_head.weight.double().T).log_softmax(-1)
    print("Largest error of a log-probability")
    for head, result in (("bfloat16", before), ("float32", after)):
        print(f"{head} head: {(result.logits.float().log_softmax(-1) - exact).abs().max():.1e}")


if __name__ == "__main__":
    main()
