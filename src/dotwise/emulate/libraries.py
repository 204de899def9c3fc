"""All that a kernel library needs to run unchanged in Triton's interpreter, as if on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from dotwise.emulate.dialect import as_the_compiler_reads
from dotwise.emulate.libdevice import interpreted_libdevice
from dotwise.emulate.machine import standing_in_if_absent
from dotwise.hardware import Target
from dotwise.runtime.untimed import untimed_autotuning


@contextmanager
def serving_libraries(target: Target) -> Iterator[None]:
    """Let autotuners, `libdevice` and aliases work, and with no GPU here answer for the target."""
    with (
        untimed_autotuning(),
        interpreted_libdevice(),
        as_the_compiler_reads(),
        standing_in_if_absent(target),
    ):
        yield
