import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from dotwise.tools.bench.inputs import read_cases

MODEL = os.environ.get("DOTWISE_TEST_MODEL")


@pytest.mark.skipif(not MODEL, reason="set DOTWISE_TEST_MODEL to a GPT-2 checkpoint, which is downloaded")
def test_on_a_pretrained_model_fp16x3_beats_pytorchs_error(cpu, tmp_path):
    script, saved = Path(__file__).parents[1] / "examples" / "gpt2.py", tmp_path / "gpt2.safetensors"
    command = [sys.executable, script, "--model", MODEL, "--tokens", "200", "--save", saved]
    rows = [
        line.split() for line in subprocess.check_output(command, text=True).splitlines() if line[:2] == "h."
    ]
    assert [row[0] for row in rows] == [case.name for case in read_cases(saved)]
    assert load_file(saved)["h.2.mlp.c_proj.a"].shape == (200, 3072)
    assert all(0 < float(ours) <= float(theirs) for *_, theirs, ours in rows)
