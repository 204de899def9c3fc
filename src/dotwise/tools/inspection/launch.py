"""Start the watched processes, and collect what they recorded.

A watched process records each dot that it compiles or interprets, in a file of its own.
"""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from dotwise.tools import processes
from dotwise.tools.inspection import records
from dotwise.tools.inspection.records import Record

# Inductor's own caches, and its compiling workers, would hand over a kernel without its IR.
_INDUCTOR = {
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def run_watched(arguments: list[str], target: str | None, quiet: bool) -> tuple[int, list[Record]]:
    """Run Python with these arguments, in Triton's interpreter if there is a target.

    `quiet` sends the program's output to standard error.
    """
    settings = _INDUCTOR | ({records.TARGET_VARIABLE: target, "TRITON_INTERPRET": "1"} if target else {})
    with TemporaryDirectory() as folder:
        command, output = [sys.executable, *arguments], sys.__stderr__ if quiet else None
        with subprocess.Popen(command, env=_environment(folder) | settings, stdout=output) as process:
            # Ctrl-C reaches the program too, and what it has compiled so far is still reported.
            before = signal.signal(signal.SIGINT, signal.SIG_IGN)
            status = process.wait()
            signal.signal(signal.SIGINT, before)
        return status if status >= 0 else 128 - status, records.read(Path(folder))


def compile_for(targets: list[str], path: str, name: str, signature: str, warps: int | None) -> list[Record]:
    """Compile one kernel for each target in a process of its own, and raise ValueError for a wrong call."""

    def compile(target: str) -> list[Record]:
        module = "dotwise.tools.inspection.ahead"
        command = [sys.executable, "-m", module, path, name, target, signature, str(warps or "")]
        with TemporaryDirectory() as folder:
            environment = _environment(folder) | {"TRITON_INTERPRET": "0"}
            done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
            if (wrong := Path(folder, records.WRONG_CALL)).exists():
                raise ValueError(wrong.read_text(encoding="utf-8"))
            if not done.returncode:
                return records.read(Path(folder))
        words = next((line for line in reversed(done.stderr.splitlines()) if "rror" in line), "")
        refusal = f"the compiler ended with status {done.returncode}. {words}".strip()
        return [Record(os.path.abspath(path), line=1, function=name, target=target, refusal=refusal)]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [record for found in pool.map(compile, targets) for record in found]


def _environment(folder: str) -> dict[str, str]:
    return processes.environment({records.FOLDER_VARIABLE: folder, "TRITON_STORE_BINARY_ONLY": "0"})
