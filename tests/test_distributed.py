import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dotwise.numerics.bounds import relative_bound
from dotwise.numerics.schemes import FP16X3

pytestmark = [
    pytest.mark.usefixtures("cpu"),
]


def torchrun(*program):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
        *program,
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.check_output(
        command, cwd=Path(__file__).parents[1], env=environment, text=True, timeout=300
    )


def test_two_processes_give_the_bits_of_one():
    assert torchrun("-m", "tests.distributed_worker").count("checked") == 2


def test_the_example_runs_each_way():
    differences = re.findall(r"by (\S+)$", torchrun("examples/distributed.py"), re.MULTILINE)
    assert len(differences) == 3
    assert max(map(float, differences)) < relative_bound(FP16X3, 256)
