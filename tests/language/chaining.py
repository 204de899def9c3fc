"""A loop with two dots in each turn, and what the compiling process is asked about it."""

import re

import triton
import triton.language as tl
from triton.compiler import ASTSource

from dotwise.hardware.toolchain import gpu_target
from dotwise.language import tl_dot
from tests.language.compiling import code_sections


@triton.jit
def two_dots(a, b, c, turns, FORM: tl.constexpr, PRECISION: tl.constexpr, PITCH: tl.constexpr):
    places = tl.arange(0, 64)[:, None] * PITCH + tl.arange(0, 32)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for turn in range(turns):
        for half in tl.static_range(1 if FORM == "single" or FORM == "bare single" else 2):
            x, y = tl.load(a + places + turn * 64 + half * 32), tl.load(b + places + turn * 64 + half * 32).T
            if FORM == "bare" or FORM == "bare single":
                total = tl.dot(x, y, total, PRECISION)
            elif FORM == "bare +=":
                total += tl.dot(x, y, None, PRECISION)
            elif FORM == "+=" or (FORM == "mixed" and half == 0):
                total += tl_dot(x, y, PRECISION)
            elif FORM == "where":
                total = tl.where(turns > turn + half, tl_dot(x, y, PRECISION, total), total)
            elif FORM == "cast":
                total = tl_dot(x, y, PRECISION, total).to(tl.float16).to(tl.float32)
            else:
                total = tl_dot(x, y, PRECISION, total)
    tl.store(c + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], total)


def compile_loop(target, form, type, precision):
    values = {"FORM": form, "PRECISION": precision, "PITCH": 4096}
    signature = {"a": f"*{type}", "b": f"*{type}", "c": "*fp32", "turns": "i32"} | dict.fromkeys(
        values, "constexpr"
    )
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    options = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}
    return triton.compile(ASTSource(two_dots, signature, values, aligned), gpu_target(target), options)


def count_early_reads(kernel):
    """Of tensor memory that a product has started to write, with no wait for that product in between."""
    running, products, early = {}, 0, 0
    for line in kernel.asm["ttgir"].splitlines():
        if re.search(r"scf\.(for|yield)", line):
            running = {}
        elif found := re.search(r"tc_gen5_mma \S+, \S+, (%\w+).*?(%\w+)\[", line):
            running[found[1]], products = found[2], products + 1
        elif found := re.search(r"wait_barrier (%\w+)", line):
            running = {memory: barrier for memory, barrier in running.items() if barrier != found[1]}
        elif found := re.search(r"tmem_load (%\w+)", line):
            early += found[1] in running
    assert products > 1
    return early


def early_reads(*arguments):
    return count_early_reads(compile_loop(*arguments))


def machine_code(target, form):
    return code_sections(compile_loop(target, form, "fp16", "ieee").asm["cubin"])
