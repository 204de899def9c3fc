"""A formula gives what its function gives, or says which condition the argument fails."""

from dataclasses import dataclass
from math import ceil
from typing import ClassVar

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotwise.runtime.symbolic import larger, trace

SIZES = st.tuples(st.integers(1, 300), st.integers(1, 300))


def tiles(sizes):
    rows, columns = sizes
    whole, rest = divmod(rows, 16)
    depth = 1 << (columns - 1).bit_length()
    slices = ceil(columns / 64) if rows % 4 == 0 else -(-rows // 32)
    return (whole + bool(rest), 0 + 1 * slices), larger(rows, columns) * depth - 3, 7 - rows


@given(SIZES, st.lists(SIZES, min_size=30, max_size=30))
def test_a_formula_agrees_with_its_function_wherever_its_conditions_hold(example, others):
    formula = trace(tiles, example)
    assert formula(example) == tiles(example)
    for each in others:
        assert type(found := formula(each)) is int or found == tiles(each)


def test_a_formula_serves_other_sizes_that_take_the_same_branches_and_no_others():
    formula = trace(tiles, (36, 100))
    assert formula((100, 70)) == tiles((100, 70))
    failed = [formula(each) for each in ((37, 100), (32, 100), (36, 200))]
    assert (set(map(type, failed)), len(set(failed))) == ({int}, 3)


@pytest.mark.parametrize("look", [hash, repr, str, "{}".format, lambda x: len(range(x)), {5: 0}.get])
def test_a_function_that_looks_at_a_size_is_limited_to_that_size(look):
    formula = trace(lambda sizes: (sizes[1] + 1, look(sizes[0])), (5, 6))
    assert (formula((5, 9)), type(formula((4, 6)))) == ((10, look(5)), int)


@dataclass(frozen=True)
class Job:
    sizes: tuple
    tile: int
    name: str = "a'b\n"

    varying: ClassVar = ("sizes",)


def test_only_the_listed_fields_may_differ_and_only_in_their_numbers():
    formula = trace(lambda job: (job.sizes[0] * job.tile, job.name), Job((3, True, None), 8))
    assert formula(Job((5, True, None), 8)) == (40, "a'b\n")
    others = [Job(x, 8) for x in ((3, False, None), (3, True, 1), (3, True), (3.0, True, None), None)]
    assert {type(formula(x)) for x in (*others, Job((3, True, None), 16), (3, 8))} == {int}
