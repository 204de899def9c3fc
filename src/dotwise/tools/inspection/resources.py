"""The shared memory, registers and spills of a compiled kernel, read from its binary with no GPU."""

import re
import subprocess
from tempfile import NamedTemporaryFile
from typing import Any

import triton

REGISTER_BYTES = 4


def resources_of(kernel: Any) -> dict[str, Any]:
    """Return the fields of a `Record` that describe a dot's whole kernel."""
    registers = spills = None
    if "cubin" in kernel.asm:
        with NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, spills = (_number(rf"{name}:(\d+)", usage) for name in ("REG", "STACK"))
    elif assembly := kernel.asm.get("amdgcn"):
        registers = _number(r"\.vgpr_count:\s+(\d+)", assembly)
        spills = REGISTER_BYTES * _number(r"\.vgpr_spill_count:\s+(\d+)", assembly)
    return {
        "kernel": kernel.name,
        "shared_memory": kernel.metadata.shared,
        "registers": registers,
        "spills": spills,
    }


def _number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))
