"""The programs of `dotwise bench --models` that spend their time in cuDNN's layers.

Each builder takes `small`, which asks for sizes that a CPU runs in seconds.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from dotwise.tools.bench.program import Model, Program, classifier_training


def classifier(name: str, batch: int, small: bool) -> Program:
    """Build the training of one of timm's networks."""
    import timm

    count, side = (2, 32) if small else (batch, 224)
    inputs = torch.randn(count, 3, side, side), torch.randint(1000, (count,))
    # ResNet's and ConvNeXt's blocks would start out as the identity, and hide any error.
    options: dict[str, dict] = {"resnet": {"zero_init_last": False}, "convnext_tiny": {"ls_init_value": 1.0}}
    model = timm.create_model(name, **options.get(name.rstrip("0123456789"), {}))
    return classifier_training(model, inputs, parts=1 if small else 4)


def _at_highest(name: str, small: bool) -> Program:
    return replace(classifier(name, 64, small), names_highest=True)


def _wav2vec2(small: bool) -> Program:
    """Build wav2vec2's inference, with six layers, on 16 clips of ten seconds."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    sizes = {"hidden_size": 48, "intermediate_size": 64, "conv_dim": [32] * 7} if small else {}
    model = Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=1 if small else 6, **sizes))
    sound = torch.randn(1, 2000) if small else torch.randn(16, 160_000)
    return Program(model, (sound,), forward=lambda m, x: m(x).last_hidden_state, parts=1 if small else 4)


def _recurrent(cell: str, steps: int, batch: int, inputs: int, units: int, small: bool) -> Program:
    x = torch.randn(4, 2, inputs) if small else torch.randn(steps, batch, inputs)
    layer = getattr(nn, cell)(inputs, min(units, 64) if small else units)
    return Program(
        layer, (x,), forward=lambda m, x: m(x)[0], mode="train", loss=lambda y, _: y[::8].square().mean()
    )


def _layer(cell: str, steps: int, batch: int, inputs: int, units: int) -> Model:
    title = f"{cell} of {inputs} to {units} units, {steps} steps, batch {batch}, training"
    return Model(title, partial(_recurrent, cell, steps, batch, inputs, units))


MODELS = {
    "resnet-50": Model("ResNet-50, batch 128, training", partial(classifier, "resnet50", 128), "timm"),
    "convnext": Model("ConvNeXt-T, batch 64, training", partial(classifier, "convnext_tiny", 64), "timm"),
    "efficientnet": Model(
        'EfficientNet-B0, batch 64, training at "highest"', partial(_at_highest, "efficientnet_b0"), "timm"
    ),
    "mobilenet-training": Model(
        'MobileNetV2, batch 64, training at "highest"', partial(_at_highest, "mobilenetv2_100"), "timm"
    ),
    "wav2vec2": Model("wav2vec2 of six layers, 16 clips of 10 s, inference", _wav2vec2, "transformers"),
    "lstm-1024": _layer("LSTM", 100, 256, 1024, 1024),
    "lstm-512": _layer("LSTM", 200, 64, 512, 512),
    "gru-512": _layer("GRU", 200, 64, 512, 512),
    "lstm-256": _layer("LSTM", 200, 1024, 64, 256),
    "gru-256": _layer("GRU", 200, 1024, 64, 256),
    "lstm-128": Model(
        'LSTM of 128 to 128 units, 500 steps, batch 32, training at "highest"',
        lambda small: replace(_recurrent("LSTM", 500, 32, 128, 128, small), names_highest=True),
    ),
}
