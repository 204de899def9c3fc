"""What the compiling process is asked. Each answer is plain data."""

import re
import runpy
import struct
from importlib import import_module

import triton
import triton.language as tl
from triton.compiler import ASTSource, make_backend

from dotwise.hardware.facts import BITS_OF_TYPE, FLOAT8
from dotwise.hardware.toolchain import gpu_target
from dotwise.tools.inspection.assembly import mnemonics
from tests.language.kernel import case_kernel, constants, pointer_types


def compile_kernel(target, kernel, pointers, values, warps=4):
    signature = {name: "*" + type.replace("int", "i") for name, type in pointers.items()}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    source = ASTSource(kernel, signature | dict.fromkeys(values, "constexpr"), values, aligned)
    return triton.compile(source, gpu_target(target), {"num_warps": warps})


def compile_case(target, case, bare=False):
    return compile_kernel(target, case_kernel, pointer_types(case), constants(case, bare), case.warps)


def matrix_instructions(kernel):
    return {
        name for name in mnemonics(kernel) if re.match(r"mma\.|wgmma\.mma|tcgen05\.mma|v_mfma|v_wmma", name)
    }


def instructions(target, case, bare=False):
    return matrix_instructions(compile_case(target, case, bare))


def machine_code(target, case, bare):
    kernel = compile_case(target, case, bare)
    return code_sections(kernel.asm["cubin" if "cubin" in kernel.asm else "hsaco"]), kernel.metadata.shared


def code_sections(elf):
    """The executable sections of a 64-bit ELF file, without the line numbers beside them."""
    (start,), (size, count) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HH", elf, 0x3A)
    headers = (struct.unpack_from("<IIQQQQ", elf, start + index * size) for index in range(count))
    return b"".join(elf[offset : offset + length] for _, _, flags, _, offset, length in headers if flags & 4)


def refusal(function, *arguments):
    """The innermost message of the error that it raises, or None."""
    try:
        function(*arguments)
    except Exception as error:
        while error.__cause__:
            error = error.__cause__
        return str(error)
    return None


def limits(target):
    """The precisions, the 8-bit floats and each type's least tile, as the backend states them."""
    backend = make_backend(gpu_target(target))
    options = backend.parse_options({})
    least = backend.get_codegen_implementation(options)["min_dot_size"]
    blocks = {type: tl.block_type(tl.dtype(type), [16, 16]) for type in BITS_OF_TYPE if type != "tf32"}
    float8 = set(options.supported_fp8_dtypes) & set(FLOAT8) - {"fp8e4b15"}
    return set(options.allowed_dot_input_precisions), float8, {t: least(x, x) for t, x in blocks.items()}


def compile_as_inductor_would(target, case, folder):
    """From a copy of the kernel's source, in a module that has only Triton's imports."""
    from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code

    path = folder / "copied.py"
    source = user_defined_triton_kernel_transitive_closure_source_code(case_kernel)
    path.write_text(f"import triton\nimport triton.language as tl\n@triton.jit\n{source}", encoding="utf-8")
    kernel = runpy.run_path(str(path))["case_kernel"]
    return source, matrix_instructions(compile_kernel(target, kernel, pointer_types(case), constants(case)))


def compile_function(target, kernel_name, pointers, values):
    module, name = kernel_name.rsplit(".", 1)
    return matrix_instructions(compile_kernel(target, getattr(import_module(module), name), pointers, values))
