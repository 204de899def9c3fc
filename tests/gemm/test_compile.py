"""The kernels compile for each target, fit its shared memory, and use its matrix unit."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dotwise.hardware import TARGETS

pytestmark = pytest.mark.usefixtures("kernels")

INSTRUCTIONS = {
    "sm_80": {
        "fp16": r"mma\.sync.*m16n8k16.*f16\.f16",
        "bf16": r"mma\.sync.*bf16",
        "tf32": r"mma\.sync.*tf32",
    },
    "sm_90": {"fp16": r"wgmma.*k16\.f32\.f16\.f16", "bf16": r"wgmma.*bf16", "tf32": r"wgmma.*tf32"},
    "sm_100": {"fp16": r"tcgen05\.mma.*f16", "bf16": r"tcgen05\.mma.*f16", "tf32": r"tcgen05\.mma.*tf32"},
    "gfx942": {"fp16": r"v_mfma_f32_.*_f16", "bf16": r"v_mfma_f32_.*_bf16", "tf32": r"v_mfma_f32_.*_xf32"},
    "gfx950": {"fp16": r"v_mfma_f32_.*_f16", "bf16": r"v_mfma_f32_.*_bf16"},
    "gfx90a": {"bf16": r"v_mfma_f32_.*bf16"},
}
INSTRUCTIONS["sm_120"] = INSTRUCTIONS["sm_80"]


def compile_for(target, *plans):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gemm.compile_for", target, *plans]
    root = Path(__file__).parents[2]
    found = json.loads(subprocess.check_output(command, cwd=root, env=environment))
    assert max(kernel["shared"] for kernel in found.values()) <= TARGETS[target].shared_memory
    return {plan: " \n".join(kernel["instructions"]) for plan, kernel in found.items()}


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942", "gfx950"])
def test_fp16x3_runs_on_the_matrix_unit(target):
    plans = ["presplit", "streamed-split-k"] + (["short", "streamed-short"] if TARGETS[target].rates else [])
    for plan, instructions in compile_for(target, *plans).items():
        assert re.search(INSTRUCTIONS[target]["fp16"], instructions), plan
        assert ("cp.async.bulk.tensor" in instructions) == TARGETS[target].descriptors, plan


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_the_largest_schemes_of_the_other_formats_do_too(target):
    schemes = [scheme for scheme in ("bf16x6", "tf32x3") if scheme[:4] in INSTRUCTIONS[target]]
    found = compile_for(target, "ieee", *schemes)
    for scheme in schemes:
        assert re.search(INSTRUCTIONS[target][scheme[:4]], found[scheme]), scheme
    assert not any(re.search(pattern, found["ieee"]) for pattern in INSTRUCTIONS[target].values())
