"""Start a user's program as Python would, with dotwise in each of its processes, and end as it ends.

A witness is a second child process, which only tells whether a signal has reached it too.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn

_PASSED_ON = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "PWR", "IO")
"""The signals that would end this process, and that come from outside it. Real-time ones are added."""
_DEAF = ("-I", "-E", "-S")
"""The flags under which Python would ignore `startup/`."""
# This option of Linux's `prctl` has a signal sent to a process when its parent ends.
_PR_SET_PDEATHSIG = 1


def python() -> list[str]:
    """Return the command for this interpreter, with the flags that it was given."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.__stdout__, "write_through", False) else []
    # In the C locale Python switches UTF-8 mode on, and changes the environment so that its children do not.
    utf8 = ["-Xutf8"] * sys.flags.utf8_mode
    return [sys.executable, *(each for each in flags if each not in _DEAF), *unbuffered, *utf8]


def environment(variables: dict[str, str]) -> dict[str, str]:
    """Return an environment with these variables, and with `startup/sitecustomize.py` in reach to act on
    them."""
    paths = filter(None, (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")))
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}


def become(command: list[str], variables: dict[str, str]) -> NoReturn:
    """Replace this process by the program. Where there is no `exec`, run it and end as it ends."""
    if os.name == "posix":
        os.execve(command[0], command, environment(variables))
    end_with(supervise(command, variables, lambda: None))


def supervise(command: list[str], variables: dict[str, str], on_termination: Callable[[], object]) -> int:
    """Run a program, deliver each signal to it once, and return its status or minus the fatal signal."""
    named = (getattr(signal, f"SIG{name}", None) for name in _PASSED_ON)
    real_time = range(signal.SIGRTMIN, signal.SIGRTMAX + 1) if hasattr(signal, "SIGRTMIN") else ()
    numbers = [x for x in (*filter(None, named), *real_time) if signal.getsignal(x) != signal.SIG_IGN]
    with _witness(numbers, command[1:]) as reached_others:
        program = subprocess.Popen(
            command,
            env=environment(variables),
            close_fds=False,
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )
        waiting = deque[int]()

        def pass_on(number: int, _: object) -> None:
            # A handler can interrupt a handler, and the witness answers one question at a time.
            waiting.append(number)
            is_first = len(waiting) == 1
            while is_first and waiting:
                if not (reached_others(waiting[0]) and _is_in_our_group(program)):
                    program.send_signal(waiting[0])
                if waiting[0] == signal.SIGTERM:
                    on_termination()
                waiting.popleft()

        before = {each: signal.signal(each, pass_on) for each in numbers}
        try:
            return program.wait()
        finally:
            # A scheduler may well signal again while the report is written. Only Ctrl-C cuts that short.
            for number, handler in before.items():
                signal.signal(number, handler if number == signal.SIGINT else signal.SIG_IGN)


@contextmanager
def _witness(numbers: list[int], arguments: list[str]) -> Iterator[Callable[[int], bool]]:
    """Give a function that tells whether a signal was sent to the whole job, and not to this process alone.

    The witness has the program's arguments too, so that `pkill -f` finds both or neither.
    """
    if os.name != "posix":
        yield lambda number: number == signal.SIGINT
        return
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "witness.py", *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parent,
        preexec_fn=partial(signal.pthread_sigmask, signal.SIG_BLOCK, numbers),
    ) as process:

        def ask(number: int) -> bool:
            assert process.stdin is not None
            assert process.stdout is not None
            return (
                process.poll() is None
                and bool(process.stdin.write(b"%d\n" % number))
                and process.stdout.read(1) == b"1"
            )

        yield ask


def _is_in_our_group(program: subprocess.Popen) -> bool:
    try:
        return os.name != "posix" or os.getpgid(program.pid) == os.getpgrp()
    except ProcessLookupError:
        return False


def end_with(status: int) -> NoReturn:
    """Exit with `status`, or by the signal that it stands for. A shell's loop stops on Ctrl-C only then."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _end_with_parent() -> None:
    """Have Linux kill this child when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
