"""Compile one kernel for one target, with no GPU. It has a process to itself, since a compiler may crash.

A `Seen` is a dot as Triton's front end has met it.
"""

import os
import sys
from collections import ChainMap
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import Any

import triton
from triton.compiler import ASTSource

from dotwise.emulate.machine import standing_in_if_absent
from dotwise.hardware import find_target
from dotwise.hardware.toolchain import gpu_target
from dotwise.tools.inspection import records
from dotwise.tools.inspection.compiled import read_again
from dotwise.tools.inspection.frontend import Seen
from dotwise.tools.inspection.signature import read_signature


def compile_ahead(folder: Path, path: str, name: str, target: str, signature: str, warps: str) -> None:
    """Compile a kernel for a target, and write a record in `folder` if the compiler refuses it.

    The dots of a kernel that compiles are recorded by the hooks that `inspect` has put into this process.
    A wrong path, name or signature raises ValueError.
    """
    # The file may switch the interpreter on when it finds no GPU.
    triton.knobs.runtime.interpret = False
    entry = find_target(target)
    with standing_in_if_absent(entry):
        kernel, tuned, options = _find_kernel(_load(Path(path).absolute()), name)
    source = ASTSource(kernel, *read_signature(signature, kernel, tuned))
    options |= {"num_warps": int(warps)} if warps else {}
    whole = records.Record(os.path.abspath(path), kernel.fn.__code__.co_firstlineno, name, target)
    if not target.startswith(("sm_", "gfx")):
        return records.write(folder, whole._replace(evidence=records.NOT_COMPILED))
    seen: list[Seen] = []
    try:
        read_again(source, gpu_target(target), options, seen)
        seen = []
        needed = triton.compile(source, gpu_target(target), options).metadata.shared
    except Exception as error:
        # Triton's errors, ptxas's and those of the kernel's own code have no class in common.
        reason, in_a_dot = _cause(error)
        culprit = seen[-1] if seen and in_a_dot else None
        records.write(
            folder,
            culprit.record(entry, None, "compiled", reason) if culprit else whole._replace(refusal=reason),
        )
    else:
        if needed > entry.shared_memory:
            reason = f"it needs {needed:,} bytes of shared memory, and the card has {entry.shared_memory:,}"
            records.write(folder, whole._replace(refusal=reason))


def _load(path: Path) -> ModuleType:
    """Import a file, as a module of its package if it lies in one, so that its own imports work."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(root))
    try:
        if root != path.parent:
            return import_module(".".join(path.with_suffix("").relative_to(root).parts))
        spec = spec_from_loader("inspected", SourceFileLoader("inspected", str(path)))
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ValueError(f"importing {path.name} failed: {type(error).__name__}: {error}") from None
    return module


def _find_kernel(module: ModuleType, name: str) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Return the named kernel, with the constants and options of its first configuration if it is
    autotuned."""
    kernels = {key: _layers(each) for key, each in _members(module, module.__name__)}
    kernels = {key: layers for key, layers in kernels.items() if isinstance(layers[-1], triton.JITFunction)}
    if name not in kernels:
        raise ValueError(f"there is no kernel {name!r} in that file; it has {', '.join(kernels) or 'none'}")
    config = next((each.configs[0] for each in kernels[name] if getattr(each, "configs", None)), None)
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages} if config else {}
    return kernels[name][-1], config.kwargs if config else {}, options


def _members(owner: Any, home: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a module's members, and those of the classes that it defines as `Class.name`."""
    spaces = [vars(each) for each in getattr(owner, "__mro__", [owner])]
    for key, each in ChainMap(*spaces).items():
        yield prefix + key, each.__func__ if isinstance(each, staticmethod) else each
        if isinstance(each, type) and (each.__module__, each.__qualname__) == (home, prefix + key):
            yield from _members(each, home, f"{prefix}{key}.")


def _layers(value: Any) -> list[Any]:
    """Return a kernel's wrappers, such as its autotuner, from the outermost down to the kernel itself."""
    wraps = isinstance(value, triton.KernelInterface) and not isinstance(value, triton.JITFunction)
    return [value, *_layers(value.fn)] if wraps else [value]


def _cause(error: BaseException) -> tuple[str, bool]:
    """Return the first error's words, and whether `tl.dot` raised it."""
    while error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error) or repr(error)
    return " ".join(text.split()), any(
        frame.f_code.co_name == "dot" for frame, _ in walk_tb(error.__traceback__)
    )


if __name__ == "__main__":
    folder = Path(os.environ[records.FOLDER_VARIABLE])
    try:
        compile_ahead(folder, *sys.argv[1:])
    except ValueError as wrong:
        (folder / records.WRONG_CALL).write_text(str(wrong), encoding="utf-8")
