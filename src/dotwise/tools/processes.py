"""Start a user's program as Python would, with dotwise in each of its processes, and end as it ends."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_DEAF = ("-I", "-E", "-S")
"""Under these Python would ignore `startup/`."""
_PR_SET_PDEATHSIG = 1


def python() -> list[str]:
    """This interpreter, with the flags that it was given."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.__stdout__, "write_through", False) else []
    return [sys.executable, *(each for each in flags if each not in _DEAF), *unbuffered]


def environment(variables: dict[str, str]) -> dict[str, str]:
    """With `startup/sitecustomize.py` in reach, which acts on those variables."""
    paths = filter(None, (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")))
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}


def become(command: list[str], variables: dict[str, str]) -> NoReturn:
    if os.name == "posix":
        os.execve(command[0], command, environment(variables))
    end_with(supervise(command, variables, lambda: None))


def supervise(command: list[str], variables: dict[str, str], on_termination: Callable[[], object]) -> int:
    """Returns its status, or minus the signal that ended it. Signals to this process are passed on."""
    program = subprocess.Popen(
        command,
        env=environment(variables),
        close_fds=False,
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    )

    def pass_on(number: int, _: object) -> None:
        if signal.Signals(number).name not in ("SIGINT", "SIGQUIT") or not _has_the_keyboard():
            program.send_signal(number)
        if number == signal.SIGTERM:
            on_termination()

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    before = {x: signal.signal(x, pass_on) for x in numbers if signal.getsignal(x) != signal.SIG_IGN}
    try:
        return program.wait()
    finally:
        # A scheduler may well send SIGTERM again while the report is written.
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if number == signal.SIGTERM else handler)


def end_with(status: int) -> NoReturn:
    """By the same signal, if that is what `status` says. A shell's loop stops on Ctrl-C only then."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _has_the_keyboard() -> bool:
    """Then Ctrl-C has reached the program too."""
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
