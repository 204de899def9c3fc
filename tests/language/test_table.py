"""The hardware table, and what `dotwise info` makes of it, against Triton's own backends."""

import pytest

from dotwise.hardware import NEWEST_TRITON, TARGETS, Shape
from dotwise.hardware.toolchain import table_version
from dotwise.tools.info.dot import describe_dot
from tests.language import compiling
from tests.language.cases import Case
from tests.language.test_matrix import COMPILED
from tests.support import on_oldest

TRITON = table_version()


def case_of(type, tile, **options):
    operands = "fp32" if type == "tf32" else type
    return Case(*tile, "tf32" if type == "tf32" else "ieee", operands, operands, **options)


def smallest(target, instruction):
    return Shape(*map(max, instruction.tiles[0], target.smallest_tile(instruction.type, TRITON)))


def told_and_compiled(compiler, target, case):
    dot = "x".join(str(size) for size in (case.batch, case.m, case.n, case.k) if size)
    told = describe_dot(TARGETS[target], TRITON, dot, case.a, case.precision, case.warps).instruction
    return {told.name} if told else set(), compiler(compiling.instructions, target, case)


@pytest.mark.parametrize("target", COMPILED)
@pytest.mark.oldest_triton
def test_precisions_types_and_smallest_tiles_are_the_backends(compiler, target):
    entry = TARGETS[target]
    precisions, float8, tiles = compiler(compiling.limits, target)
    assert (precisions, float8) == (set(entry.precisions), set(entry.float8))
    assert tiles == {type: entry.smallest_tile(type, TRITON) for type in tiles}


def by_version(name):
    """CI repeats it on the oldest Triton if that has instructions of its own there."""
    return (
        on_oldest(name) if any(each.before <= NEWEST_TRITON for each in TARGETS[name].instructions) else name
    )


@pytest.mark.parametrize("target", [by_version(name) for name in COMPILED if TARGETS[name].instructions])
def test_each_instruction_is_in_the_assembly_of_its_smallest_tile(compiler, target):
    for each in TARGETS[target].instructions:
        if each.since <= TRITON < each.before:
            case = case_of(each.type, smallest(TARGETS[target], each))
            assert told_and_compiled(compiler, target, case) == ({each.name}, {each.name}), case


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("sm_75", case_of("fp16", (16, 16, 16))),
        ("sm_75", case_of("int8", (16, 16, 4))),
        ("sm_80", case_of("tf32", (16, 16, 4))),
        ("sm_80", case_of("tf32", (64, 64, 4))),
        ("sm_80", case_of("fp8e5", (16, 16, 32))),
        ("sm_86", case_of("fp64", (16, 16, 16))),
        ("sm_90", case_of("fp16", (32, 64, 16))),
        ("sm_90", case_of("fp16", (64, 8, 16))),
        ("sm_90", case_of("fp16", (64, 16, 16), warps=2)),
        ("sm_90", case_of("fp16", (64, 16, 16), batch=2)),
        ("sm_90", case_of("fp8e4nv", (16, 16, 32))),
        ("sm_100", case_of("bf16", (64, 64, 16), warps=16)),
        ("gfx908", case_of("bf16", (64, 16, 4))),
        ("gfx90a", case_of("bf16", (32, 32, 4))),
        ("gfx942", case_of("tf32", (8, 32, 16))),
        ("gfx942", case_of("fp16", (16, 16, 8))),
        ("gfx942", case_of("fp16", (64, 8, 64))),
        ("gfx942", case_of("fp8e4nv", (16, 16, 16))),
        ("gfx942", case_of("int8", (1, 1, 1))),
        ("gfx1100", case_of("fp16", (8, 16, 8))),
        ("gfx1201", case_of("fp8e4b8", (16, 16, 16))),
    ],
    ids=str,
)
@pytest.mark.oldest_triton
def test_info_tells_what_a_dot_falls_back_to(compiler, target, case):
    told, compiled = told_and_compiled(compiler, target, case)
    assert told == compiled


def test_triton_cannot_compile_int8_where_the_table_says_so(compiler):
    case = case_of("int8", Shape(16, 16, 32), out="int32")
    for target in ("sm_75", "sm_80"):
        refusal = compiler(compiling.refusal, compiling.compile_case, target, case, True)
        assert (refusal is None) == TARGETS[target].int8
