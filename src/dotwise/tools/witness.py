"""A process that stands beside a supervised program, and tells which signals have reached it too.

It is started with those signals blocked, so they stay pending. Each line of its input is a signal's number,
and it answers 1 if that was pending, or else 0. It imports nothing of dotwise.
"""

import os
import select
import signal
import time

GRACE = 0.1
"""Seconds that a scheduler may take from one process of a job to the next."""
STALE = 2.0
"""Seconds after which a signal that nobody has asked about is dropped."""


def take(number: int) -> bool:
    """Return whether that signal is pending, and clear it."""
    return number in signal.sigpending() and signal.sigwait([number]) == number


def main() -> None:
    """Answer each signal number on standard input with 1 if that signal has arrived here too, or else 0."""
    unasked: set[int] = set()
    while True:
        if not select.select([0], [], [], STALE)[0]:
            for number in unasked:
                take(number)
            unasked = set(signal.sigpending())
        elif line := os.read(0, 64):
            if int(line) not in signal.sigpending():
                time.sleep(GRACE)
            unasked.discard(int(line))
            os.write(1, b"%d" % take(int(line)))
        else:
            return


if __name__ == "__main__":
    main()
