import os
import subprocess
import sys

import dotwise
from dotwise.cli import COMMANDS


def run(program):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()


def test_importing_the_package_or_its_command_loads_neither_torch_nor_triton():
    commands = ", ".join(f"dotwise.cli.{name}" for name in COMMANDS)
    assert run(f"import sys, {commands}; print({{'torch', 'triton'}} & set(sys.modules))") == "set()"


def test_the_cpu_needs_no_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, dotwise
print(dotwise.matmul(torch.ones(3), torch.ones(3), precision="fp16x3").item())
"""
    assert run(program) == "3.0"


def test_every_public_name_resolves_and_no_other():
    assert all(callable(getattr(dotwise, name)) for name in dotwise.__all__)
    assert not hasattr(dotwise, "matmull")
