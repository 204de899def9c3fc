"""Record every dot of this process for `dotwise inspect`, once the program has imported Triton."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from dotwise.runtime.imports import after_import
from dotwise.tools.inspection import records

for_good = ExitStack()
"""The patches that last until the process ends."""


def start(variables: dict[str, str]) -> None:
    """Start to record dots, into the folder that these variables of the environment name."""
    from dotwise.hardware import find_target, toolchain

    if shortfall := toolchain.triton_shortfall():
        sys.exit(f"dotwise: cannot inspect this program: {shortfall}")

    from dotwise.tools.inspection import interpreted

    write = partial(records.write, Path(variables[records.FOLDER_VARIABLE]))
    for_good.enter_context(interpreted.recording(write))
    _record_compiled(write)
    if name := variables.get(records.TARGET_VARIABLE):
        from dotwise.emulate.libraries import serving_libraries

        for_good.enter_context(interpreted.imitating(find_target(name)))
        for_good.enter_context(serving_libraries(find_target(name)))


def _record_compiled(write: Callable[[records.Record], None]) -> None:
    """Record each kernel as it loads, or at its launch where a copy with float32 dots may run instead."""
    from triton.compiler import CompiledKernel

    from dotwise.language.raising import RaisedSource
    from dotwise.tools.inspection.compiled import records_of

    load, waits_for_launch = CompiledKernel.__init__, list[Callable[[Any], bool]]()

    @cache
    def record(kernel: Any) -> None:
        for each in records_of(kernel):
            write(each)

    def load_and_record(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        load(kernel, *arguments, **keywords)
        if not (isinstance(kernel.src, RaisedSource) or any(waits(kernel) for waits in waits_for_launch)):
            record(kernel)

    def follow(launches: Any) -> None:
        launches.observers.append(record)
        waits_for_launch.append(launches.may_be_coarse)

    CompiledKernel.__init__ = load_and_record
    after_import("dotwise.override.kernels.launches", follow)
