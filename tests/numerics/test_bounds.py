import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from dotwise.hardware import TARGETS
from dotwise.numerics.bounds import U, dot_bound, relative_bound
from dotwise.numerics.schemes import DOT_SCHEMES, FP16X1, FP16X3, LEVELS, SCHEMES
from dotwise.ops.gemm import reference
from dotwise.ops.gemm.plan import SHORT_K
from dotwise.ops.gemm.rules import MIN_K

UNITS = {target.unit for target in TARGETS.values() if target.unit}
LENGTHS = [*range(64, 700), *(2**power + offset for power in range(10, 25) for offset in (-1, 0, 1))]


@pytest.mark.parametrize("level", LEVELS.values(), ids=lambda level: level.name)
def test_a_levels_fast_scheme_keeps_its_promise_on_every_unit(level):
    for unit in UNITS:
        for k in LENGTHS:
            assert relative_bound(level.fast, k, unit) <= relative_bound(level.promised_scheme, k, unit), (
                unit,
                k,
            )


def test_the_highest_promise_is_the_textbook_bound():
    assert relative_bound(LEVELS["highest"].promised_scheme, 4096) == 4096 * 2.0**-24


def test_shorter_stays_in_the_unit_keep_the_bound_of_fp16x3():
    for unit in UNITS:
        for k in range(MIN_K, SHORT_K):
            assert relative_bound(replace(FP16X3, steps=2), k, unit) <= relative_bound(FP16X3, k, unit)


@pytest.mark.parametrize("name", ["tf32", "tf32rn", "bf16x3", "fp16x1"])
def test_where_splitting_dominates_some_product_comes_within_half_of_the_bound(name):
    x = torch.linspace(1, 1.01, 80_000)[:, None, None] * torch.tensor([1.0, 1.0])
    exact = x.double() @ x.double().mT
    worst = ((reference.multiply(x, x.mT, SCHEMES[name]) - exact).abs() / exact).max()
    assert 0.5 < worst / relative_bound(SCHEMES[name], 2) <= 1


def test_the_table_in_the_docs_is_the_codes():
    page = (Path(__file__).parents[2] / "docs" / "bounds.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| `(\w+)` \|((?: [\d,]+ \|){4})$", page, re.MULTILINE))
    assert rows == {
        name: "".join(f" {relative_bound(scheme, k) / U:,.0f} |" for k in (64, 256, 4096, 65536))
        for name, scheme in SCHEMES.items()
    }


def test_the_docs_table_for_tl_dot_is_the_codes():
    page = (Path(__file__).parents[2] / "docs" / "bounds.md").read_text(encoding="utf-8")
    rows = {f"at `{name}`": (scheme, False) for name, scheme in DOT_SCHEMES.items()}
    for name, (scheme, exact) in (rows | {"of 16-bit operands": (FP16X1, True)}).items():
        cells = "".join(f" {dot_bound(scheme, k, exact_operands=exact) / U:,.0f} |" for k in (16, 64, 128))
        assert f"| {name} |{cells}\n" in page
