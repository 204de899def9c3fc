"""A compiled variant serves many shapes, each with the very arguments that its own launches would have."""

import pytest

pytest.importorskip("triton", minversion="3.6")

from dotwise.runtime import fallback
from tests.runtime import drawing


@pytest.mark.parametrize("jobs", [drawing.layers_of_one_width, drawing.attentions, drawing.convolutions])
def test_drawn_shapes_share_a_few_variants_and_get_their_own_sizes(compiler, jobs):
    assert compiler(drawing.compare_with_launches, jobs, 800) < 100


def test_products_of_any_sizes_and_layouts_get_their_own_sizes(compiler):
    assert compiler(drawing.compare_with_launches, drawing.products, 1000) < 1000


def test_memory_stops_growing_however_many_shapes_follow(compiler):
    full, later = compiler(drawing.count_objects, 2 * fallback.ROUTES_KEPT, fallback.ROUTES_KEPT)
    # A cache without a bound would keep at least one object for each of the later shapes.
    assert later - full < fallback.ROUTES_KEPT // 4
