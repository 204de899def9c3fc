import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from dotwise.tools.bench.inputs import read_cases

MODEL = os.environ.get("DOTWISE_TEST_MODEL")
needs_a_model = pytest.mark.skipif(
    not MODEL, reason="set DOTWISE_TEST_MODEL to a GPT-2 checkpoint, to download"
)

ON_THE_NOTEBOOK = """
assert gain.gain > 1.5 and "Use it" in gain._repr_html_() and not gain.as_dict()["coarse"]
assert "cuBLAS" in {each["what"] for each in in_tf32.as_dict()["coarse"]}
assert in_float32.check == "passed"
assert set(precisions.values()) == {"tf32rn", "fp16x3"}
"""


@needs_a_model
def test_the_notebook_goes_from_the_gain_to_what_is_in_tf32_and_to_tune(cpu):
    cells = json.loads((Path(__file__).parents[1] / "examples" / "report.ipynb").read_bytes())["cells"]
    code = "\n".join("".join(each["source"]) for each in cells if each["cell_type"] == "code")
    subprocess.run(
        [sys.executable, "-c", code.replace("distilbert/distilgpt2", MODEL) + ON_THE_NOTEBOOK], check=True
    )


@needs_a_model
def test_on_a_pretrained_model_fp16x3_beats_pytorchs_error(cpu, tmp_path):
    script, saved = Path(__file__).parents[1] / "examples" / "gpt2.py", tmp_path / "gpt2.safetensors"
    command = [sys.executable, script, "--model", MODEL, "--tokens", "200", "--save", saved]
    rows = [
        line.split() for line in subprocess.check_output(command, text=True).splitlines() if line[:2] == "h."
    ]
    assert [row[0] for row in rows] == [case.name for case in read_cases(saved)]
    assert load_file(saved)["h.2.mlp.c_proj.a"].shape == (200, 3072)
    assert all(0 < float(ours) <= float(theirs) for *_, theirs, ours in rows)


@needs_a_model
def test_a_float32_head_brings_log_probabilities_as_much_closer_as_it_has_more_bits(cpu):
    script = Path(__file__).parents[1] / "examples" / "float32_head.py"
    lines = subprocess.check_output([sys.executable, script, "--model", MODEL], text=True).splitlines()
    before, after = (float(line.split()[-1]) for line in lines[1:])
    # Float32 has 16 more bits, and rounds each of the 768 partial sums.
    assert 0 < after < before * 2**-16 * 768**0.5
