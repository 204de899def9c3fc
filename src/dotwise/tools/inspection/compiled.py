"""The dots of a kernel that was compiled, or that came from the cache, for `dotwise inspect`.

A `Seen` is a dot as Triton's front end has met it. Only a `tl_dot` has a `plan`, whose `mode` is None if it
multiplies by FMA and calls no `tl.dot`.
"""

from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from dotwise.hardware import Target, find_target
from dotwise.tools.inspection.assembly import Assembly
from dotwise.tools.inspection.frontend import Seen, listen, listeners
from dotwise.tools.inspection.records import FMA, Record
from dotwise.tools.inspection.resources import resources_of


def records_of(kernel: Any) -> list[Record]:
    """Return a record for each dot of a compiled kernel, with its instruction and the kernel's resources."""
    gpu, seen = kernel.metadata.target, list[Seen]()
    # A kernel that was given as IR has no source to read, and one in Gluon picks its own instructions.
    if hasattr(kernel.src, "fn") and not kernel.src.fn.is_gluon():
        read_again(kernel.src, gpu, kernel.metadata._asdict(), seen)
    if not seen:
        return []
    target = _target(gpu)
    assembly = Assembly(kernel, target)

    def instruction(each: Seen) -> str | None:
        if each.plan and each.plan.mode is None:
            return FMA
        return assembly.instruction(each.place, each.multiplied, each.plan.dot if each.plan else each.dot)

    resources = resources_of(kernel)
    return [each.record(target, instruction(each), "compiled")._replace(**resources) for each in seen]


def read_again(source: Any, gpu: GPUTarget, options: dict[str, Any], seen: list[Seen]) -> None:
    """Run the front end alone, which a cached kernel never met. `seen` stays filled if that raises."""
    backend, context = make_backend(gpu), ir.context()
    parsed = backend.parse_options(options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    listen()
    listeners.compiling = seen.append
    try:
        # Our own kernels' sources have a wrapper that serves only their first compilation.
        type(source).make_ir(
            source, gpu, parsed, backend.get_codegen_implementation(parsed), backend.get_module_map(), context
        )
    finally:
        listeners.compiling = None


def _target(gpu: GPUTarget) -> Target:
    return find_target({"cuda": f"sm_{gpu.arch}", "hip": gpu.arch}.get(gpu.backend, gpu.backend))
