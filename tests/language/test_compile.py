"""What `tl_dot` compiles to, on targets that are not here."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from dotwise.hardware import TARGETS, Shape
from dotwise.language import call, tl_dot
from dotwise.numerics.schemes import DOT_SCHEMES
from tests.language import compiling
from tests.language.cases import Case

TF32_AND_BF16 = "- tf32 tf32 tf32 bf16 bf16"
MULTIPLIED = {
    "sm_75": "- - - - - -",
    **dict.fromkeys(["sm_80", "sm_90", "sm_100", "sm_120"], TF32_AND_BF16),
    "gfx90a": "fp32 fp32 fp32 fp32 bf16 bf16",
    "gfx942": "fp32 tf32 tf32 bf16 bf16 bf16",
    "gfx950": "fp32 bf16 bf16 bf16 bf16 bf16",
    **dict.fromkeys(["gfx1100", "gfx1201"], "- - - - bf16 bf16"),
}
"""The type of the matrix instruction for ieee, tf32, tf32rn, tf32x3, bf16x3 and bf16x6."""


@pytest.mark.parametrize("target", MULTIPLIED)
def test_every_precision_compiles_to_its_own_instruction_or_a_more_accurate_one(compiler, target):
    types = {each.name: each.type for each in TARGETS[target].instructions}
    for precision, expected in zip(DOT_SCHEMES, MULTIPLIED[target].split(), strict=True):
        found = compiler(compiling.instructions, target, Case(64, 16, 16, precision, acc="fp32"))
        assert {types[name] for name in found} == {expected} - {"-"}, precision


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_where_tl_dot_does_the_same_the_machine_code_is_identical(compiler, target):
    tile = Case(64, 16, 32, acc="fp32")
    cases = [replace(tile, precision=precision) for precision in TARGETS[target].precisions]
    cases += [
        replace(tile, precision="tf32", a="fp16", b="fp16", acc=None, epilogue="add-matrix"),
        replace(tile, a="int8", b="int8", out="int32", acc="int32", batch=2),
        replace(tile, a="fp8e5", b="fp8e5"),
    ]
    codes = [compiler(compiling.machine_code, target, case, False) for case in cases]
    assert len(set(codes)) == len(cases)
    for case, code in zip(cases, codes, strict=True):
        assert code == compiler(compiling.machine_code, target, case, True), case


@pytest.mark.oldest_triton
def test_a_kernel_compiles_from_the_copy_that_torch_compile_makes(compiler, tmp_path):
    source, found = compiler(
        compiling.compile_as_inductor_would, "sm_80", Case(64, 64, 8, "tf32rn"), tmp_path
    )
    assert found == {"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"}
    assert tl_dot.fn.__globals__["SOURCE_HASH"] in source


@pytest.mark.parametrize(
    ("backend", "arch", "n", "name"),
    [
        ("intel", "", 16, "pvc"),
        ("intel", "", 8, "dg2"),
        ("cpu", None, 4, "cpu"),
        ("hip", "gfx1030", 1, "gfx1030"),
    ],
)
def test_a_backend_that_cannot_be_installed_here_is_recognised_by_its_options(backend, arch, n, name):
    options = SimpleNamespace(backend_name=backend, arch=arch, allowed_dot_input_precisions=("ieee", "tf32"))
    builder = SimpleNamespace(options=options, codegen_fns={"min_dot_size": lambda a, b: (1, n, 8.0)})
    target, smallest = call._compiler(builder)
    assert (target.name, smallest("fp32")) == (name, Shape(1, n, 8))
    assert target.precisions == (("ieee", "tf32") if backend == "intel" else ("ieee",))
