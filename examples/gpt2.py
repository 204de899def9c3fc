"""Multiply GPT-2's pretrained weights by its activations on real text, in PyTorch and in dotwise.

    python examples/gpt2.py
    dotwise bench --inputs gpt2.safetensors

The first command needs `transformers`, downloads the model, prints each layer's error and saves the
operands. The second times them, here or on another machine.
"""

import argparse
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import dotwise

# One of each kind of layer. The input of h.2.mlp.c_proj has large outliers.
LAYERS = ["h.0.attn.c_attn", "h.2.mlp.c_proj", "h.3.attn.c_proj", "h.5.mlp.c_fc"]


def capture(name: str, text: str, count: int) -> dict[str, tuple[Tensor, Tensor]]:
    """Each layer's activations, a row to a token, and its weight."""
    model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[
        0, :count
    ]
    seen: dict[str, list[Tensor]] = {layer: [] for layer in LAYERS}

    def keep(layer: str, _: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        seen[layer].append(inputs[0][0])

    for layer in LAYERS:
        model.get_submodule(layer).register_forward_pre_hook(partial(keep, layer))
    for passage in tokens.split(model.config.n_positions):
        model(passage[None])
    return {layer: (torch.cat(rows), model.get_submodule(layer).weight) for layer, rows in seen.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="openai-community/gpt2", help="a GPT-2 checkpoint, by name or folder"
    )
    parser.add_argument(
        "--tokens", type=int, default=4096, help="how much of Python's language reference to read"
    )
    parser.add_argument("--save", type=Path, default=Path("gpt2.safetensors"), help="where the operands go")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error(f"--tokens must be positive, not {options.tokens}")
    if not options.save.parent.is_dir():
        parser.error(f"the folder of {str(options.save)!r} does not exist")

    operands = capture(options.model, "\n".join(topics.values()), options.tokens)
    save_file(
        {
            f"{layer}.{side}": x
            for layer, pair in operands.items()
            for side, x in zip("ab", pair, strict=True)
        },
        options.save,
    )

    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"Normwise error against float64, on {device}\n{'layer':18}{'M x N x K':20}{'PyTorch':10}fp16x3")
    for layer, pair in operands.items():
        a, b = (x.to(device) for x in pair)
        exact = a.double() @ b.double()
        results = a @ b, dotwise.matmul(a, b, precision="fp16x3")
        theirs, ours = ((c - exact).norm() / exact.norm() for c in results)
        print(f"{layer:18}{f'{len(a)}x{b.shape[1]}x{len(b)}':20}{theirs:<10.1e}{ours:.1e}")
    print(f"\nTo time them: dotwise bench --inputs {options.save}")


if __name__ == "__main__":
    main()
