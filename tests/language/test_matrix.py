"""Tiles, warps, layouts, epilogues, precisions and types in combination, each held to its derived bound."""

import pytest

from dotwise.hardware import TARGETS
from dotwise.hardware.facts import FLOAT8
from dotwise.numerics.schemes import DOT_SCHEMES
from tests.language import compiling
from tests.language.cases import EPILOGUES, SIZES, Case, sample
from tests.language.running import check

SAMPLE = sample(150, seed=0, most_work=4096)
COMPILED = [name for name, target in TARGETS.items() if target.checked in ("run", "compiled")]


def test_the_sample_holds_every_value_of_each_choice():
    for field, values in {
        "m": SIZES,
        "n": SIZES,
        "k": SIZES,
        "epilogue": EPILOGUES,
        "precision": DOT_SCHEMES,
    }.items():
        assert {getattr(case, field) for case in SAMPLE} == set(values)


@pytest.mark.parametrize("case", SAMPLE, ids=str)
@pytest.mark.oldest_triton
def test_a_sample_is_within_its_bound(case):
    check(case)


@pytest.mark.parametrize("target", ["sm_75", "gfx942", "gfx950", "pvc"])
def test_the_steps_taken_for_other_targets_are_too(interpret_as, target):
    interpret_as(target)
    for case in SAMPLE:
        check(case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", sample(300, seed=1, most_work=8192), ids=str)
def test_the_matrix_is_within_its_bound(case):
    check(case)


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("precision", DOT_SCHEMES)
@pytest.mark.parametrize(
    ("tile", "warps", "layout"),
    [((1, 1, 1), 1, "rr"), ((64, 64, 8), 4, "cr"), ((64, 64, 64), 4, "rc"), ((128, 64, 64), 8, "cc")],
)
def test_every_precision_meets_every_epilogue(tile, warps, layout, precision, epilogue):
    check(Case(*tile, precision, warps=warps, layout=layout, epilogue=epilogue))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [1, 2, 4, 8])
@pytest.mark.parametrize("m", [1, 2, 16, 64])
@pytest.mark.parametrize(("batch", "warps"), [(1, 4), (2, 1), (2, 4), (8, 2), (16, 8)])
def test_a_batch_of_few_columns_is_right_though_tl_dot_gets_one_column_wrong(batch, warps, m, n):
    check(Case(m, n, 32, a="fp16", b="fp16", batch=batch, warps=warps))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["ieee", "tf32", "tf32rn", "bf16x3", "bf16x6"])
def test_the_largest_tile_is_within_its_bound(precision):
    check(Case(128, 128, 128, precision, acc="fp32", warps=8))


@pytest.mark.parametrize("target", COMPILED)
def test_a_sample_compiles(compiler, target):
    """Each target takes other cases. They are small, since a large dot in FMA takes long to compile."""
    entry = TARGETS[target]
    known = {each.name for each in entry.instructions}
    for case in [case for case in SAMPLE if case.work <= 64][COMPILED.index(target) :: len(COMPILED)]:
        if all(type in entry.float8 for type in (case.a, case.b) if type in FLOAT8):
            found = compiler(compiling.instructions, target, case)
            assert found <= known or (case.float8 and case.a != case.b), case
