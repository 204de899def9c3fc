"""Hold the report's measured and predicted gains against timing from outside, for docs/report.md.

    python scripts/measure_reports.py [NAME...]

No rate was fitted to these programs. Each is a training step with cuDNN's TF32 off, and random weights.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import timm
import torch
import transformers
from torch import Tensor, nn

import dotwise
from dotwise.tools.bench.clock import time_in_turns

STEPS, ROUNDS = 9, 3
Program = tuple[nn.Module, Callable[[nn.Module], Tensor]]


def on_noise(model: nn.Module, *shape: int) -> Program:
    x = torch.randn(shape)
    return model, lambda model: model(x)


def images(name: str) -> Program:
    return on_noise(timm.create_model(name), 64, 3, 224, 224)


def text(name: str, batch: int, length: int, **sizes: int) -> Program:
    config, tokens = transformers.AutoConfig.for_model(name, **sizes), torch.randint(1000, (batch, length))
    return transformers.AutoModel.from_config(config), lambda model: model(tokens).last_hidden_state


def tagger() -> Program:
    model, x = nn.GRU(300, 640, 2, bidirectional=True), torch.randn(120, 96, 300)
    return model, lambda model: model(x)[0]


PROGRAMS: dict[str, Callable[[], Program]] = {
    "mlp": lambda: on_noise(
        nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(3000, 3000), nn.GELU()))), 6000, 3000
    ),
    "encoder": lambda: on_noise(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(640, 10, batch_first=True), 6), 32, 400, 640
    ),
    "tagger": tagger,
    **{
        x: partial(images, x)
        for x in ("deit_small_patch16_224", "mixer_b16_224", "vgg16", "densenet121", "xception41")
    },
    "qwen2": partial(
        text,
        "qwen2",
        4,
        1024,
        num_hidden_layers=4,
        hidden_size=1024,
        num_key_value_heads=8,
        intermediate_size=4096,
        vocab_size=8000,
    ),
    "tiny-roberta": partial(text, "roberta", 8, 64, num_hidden_layers=4, hidden_size=192),
}


def measure(name: str) -> None:
    with torch.device("cuda"):
        model, forward = PROGRAMS[name]()

    def step() -> None:
        forward(model).square().mean().backward()
        model.zero_grad()

    ways, gains = [(nullcontext, step), (dotwise.enabled, step)], []
    for mode, _ in ways:
        with mode():
            step()
    plain, ours = time_in_turns(ways, torch.device("cuda"), ROUNDS)
    for target, steps in ((None, STEPS), ("sm_90", 2)):
        with dotwise.report(target=target) as found:
            for _ in range(steps):
                step()
        gains.append(found.gain)
    outside = f"{plain * 1e3:.1f} ms, and a gain of {plain / ours:.2f} from outside"
    print(f"{name}: {outside}; {gains[0]:.2f} measured, and {gains[1]:.2f} predicted", flush=True)


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    for each in sys.argv[1:] or PROGRAMS:
        measure(each)
