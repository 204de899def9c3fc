"""Time timm's networks in training on photos, with trained and with random weights, for docs/performance.md.

    python scripts/measure_pretrained.py PHOTOS [NAME...]

A batch is random crops of the images in the folder PHOTOS. The weights come from the Hugging Face Hub.
"""

import sys
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.profiler import ProfilerActivity, profile

import dotwise
from dotwise.tools.bench.clock import torch_set_to
from dotwise.tools.bench.models import MODELS
from dotwise.tools.bench.program import Model, Program, class_loss, classifier_training
from dotwise.tools.bench.steps import measure_model

BATCH, DEVICE = 128, torch.device("cuda")


def build(name: str, is_trained: bool, folder: Path) -> Program:
    photos = [Image.open(each).convert("RGB") for each in sorted(folder.iterdir())]
    with torch.device("cpu"):
        model = timm.create_model(name, is_trained, zero_init_last=False)
        crop = timm.data.create_transform(224, is_training=True)
        images = torch.stack([crop(photos[i % len(photos)]) for i in range(BATCH)])
    inputs = images.to(DEVICE), torch.randint(1000, (BATCH,), device=DEVICE)
    return classifier_training(model.to(DEVICE), inputs, parts=4)


def guards_share(program: Program) -> float:
    """Return the share of a step's GPU time that the guards take."""
    with torch_set_to("highest"), dotwise.enabled(), profile(activities=[ProfilerActivity.CUDA]) as found:
        class_loss(program.module(program.inputs[0]), *program.inputs).backward()
        torch.cuda.synchronize()
    times = {each.key: each.device_time_total for each in found.key_averages()}
    return sum(time for kernel, time in times.items() if "guard" in kernel) / sum(times.values())


if __name__ == "__main__":
    for name in sys.argv[2:] or ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        for is_trained in (False, True):
            make = partial(build, name, is_trained, Path(sys.argv[1]))
            MODELS[name] = Model(name, lambda _, make=make: make())
            plain, tf32, ours = measure_model(name, DEVICE).figures
            errors = (f"{x.output_error:.1e} and {x.gradient_error:.1e}" for x in (ours, plain))
            print(
                f"{name}, {is_trained=}: {ours.speedup:.2f} for TF32's {tf32.speedup:.2f};",
                "errors {} for float32's {};".format(*errors),
                f"the guards take {guards_share(make()):.1%}",
                flush=True,
            )
