"""Find the compiled kernels that have a coarse dot, and compile a twin of each that fits the card.

A dot is coarse if it is less accurate than float32. In a twin, `tl_dot` takes its place.
"""

import os
import re
from typing import Any

import triton
from triton.runtime.errors import OutOfResources

from dotwise.numerics.schemes import COARSE_MODES
from dotwise.runtime import fallback

_COARSE_DOT = re.compile(rf"tt\.dot .*inputPrecision = ({'|'.join(COARSE_MODES)})\b[^<]*<[\dx]+f32[,>]")
_TF32_INSTRUCTION = re.compile(r"mma\S*[.:]tf32|v_mfma\w+_xf32")
_QUOTED = re.compile(r'"([^"]*)"')


def may_be_coarse(kernel: Any) -> bool:
    """Return whether a kernel is not dotwise's own, and may have a coarse float32 dot."""
    function = getattr(kernel.src, "fn", None)
    if hasattr(kernel.src, "raised_to") or getattr(function, "__module__", "").startswith("dotwise."):
        return False
    if function is None or function.is_gluon():
        return _TF32_INSTRUCTION.search(_assembly(kernel)) is not None
    # Triton can be told to keep nothing but the binary.
    return "ttir" not in kernel.asm or _COARSE_DOT.search(kernel.asm["ttir"]) is not None


def compile_twin(kernel: Any) -> Any:
    """Compile and load a kernel with its dots raised.

    Pieces take more shared memory than whole values. So it tries fewer stages, and then "ieee" dots.
    """
    from dotwise.language.raising import RaisedSource

    if not hasattr(kernel.src, "fn") or kernel.src.fn.is_gluon():
        raise RuntimeError(_refusal(kernel, "a kernel in Gluon or in IR picks its own instructions"))
    options, failure = _options(kernel), None
    for precision in ("highest", "ieee"):
        for stages in range(max(options["num_stages"], 1), 0, -1):
            try:
                source = RaisedSource(kernel.src, precision)
                twin = triton.compile(source, kernel.metadata.target, options | {"num_stages": stages})
                twin._init_handles()
            except OutOfResources as error:
                failure = error
                continue
            except Exception as error:
                # Triton's errors and ptxas's have no class in common.
                failure = error
                if precision == "highest":
                    cause = fallback.last_words(error)
                    fallback.warn_once(f"raises the dots of {kernel.name} by slower FMA, after {cause}")
                break
            return twin
    assert failure is not None
    refusal = _refusal(kernel, fallback.last_words(failure))
    if isinstance(failure, OutOfResources):
        # An autotuner goes on to its next configuration after this error alone.
        raise _DoesNotFit(refusal) from failure
    raise RuntimeError(refusal) from failure


class _DoesNotFit(OutOfResources):
    """Triton's error for a kernel that is too large, with a message of our own."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple:
        return type(self), (self.message,)


def _options(kernel: Any) -> dict[str, Any]:
    """Return the options that a kernel was compiled with. JSON has turned their tuples into lists.

    Environments share Triton's cache, so it may name a library of one that is gone. Triton then adds its own.
    """

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    options = {name: frozen(value) for name, value in kernel.metadata._asdict().items()}
    libraries = dict(options.get("extern_libs") or ())
    return options | {"extern_libs": {name: x for name, x in libraries.items() if os.path.exists(x)}}


def _assembly(kernel: Any) -> str:
    return kernel.asm.get("ptx") or kernel.asm.get("amdgcn") or ""


def _refusal(kernel: Any, why: str) -> str:
    return (
        f"dotwise cannot raise the dot at {_place(kernel)} to float32's accuracy ({why}); "
        'to allow it TF32, leave "kernels" out of ops='
    )


def _place(kernel: Any) -> str:
    """Return the file and line of a kernel's first TF32 instruction, or else of the kernel."""
    assembly = _assembly(kernel)
    found = _TF32_INSTRUCTION.search(assembly)
    for number, line in re.findall(r"\.loc\s+(\d+) (\d+)", assembly[: found.start() if found else 0])[-1:]:
        if file := re.search(rf'\.file\s+{number} (".*")', assembly):
            return f"{'/'.join(_QUOTED.findall(file[1]))}:{line}"
    if hasattr(kernel.src, "fn"):
        code = kernel.src.fn.fn.__code__
        return f"{code.co_filename}:{code.co_firstlineno}"
    return str(kernel.src.path)
