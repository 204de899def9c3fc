"""Record every dot of this process, once the program has imported Triton."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

from dotwise.tools.inspection import records


def start(variables: dict[str, str]) -> None:
    from dotwise.hardware import find_target, toolchain

    if shortfall := toolchain.triton_shortfall():
        sys.exit(f"dotwise: cannot inspect this program: {shortfall}")

    from triton.compiler import CompiledKernel

    from dotwise.tools.inspection import compiled, frontend, interpreted

    write = partial(records.write, Path(variables[records.FOLDER]))
    frontend.listen(lambda seen: write(interpreted.record_of(seen)))
    if name := variables.get(records.TARGET):
        interpreted.stand_in_for(find_target(name))
    load = CompiledKernel.__init__

    def load_and_record(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        load(kernel, *arguments, **keywords)
        for record in compiled.records_of(kernel):
            write(record)

    CompiledKernel.__init__ = load_and_record
