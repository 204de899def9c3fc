"""Time the first training step of a Llama of three layers, with an empty kernel cache and with a warm one.

    python scripts/first_step.py

Each run is a process of its own, in which PyTorch has already taken a step, so the extra time is dotwise's.
"""

import os
import subprocess
import sys
import tempfile
import time


def measure() -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import dotwise

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 3, "vocab_size": 32000}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8))
        tokens = torch.randint(32000, (4, 1024))

    def step(first: bool = False) -> float:
        start = time.perf_counter()
        if first:
            dotwise.enable()
        model(tokens, labels=tokens).loss.backward()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    step()
    first, later = step(first=True), step()
    print(f"{first:.2f} s for the first step, and {later:.2f} s for the next")


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            print(f"{state} cache: ", end="", flush=True)
            command = [sys.executable, __file__, "--measure"]
            subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    measure() if "--measure" in sys.argv else main()
