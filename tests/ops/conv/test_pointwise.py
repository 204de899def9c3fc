"""A weight gradient of one tap with channels first, as a product for each image."""

import pytest

pytest.importorskip("triton", minversion="3.6")

from dotwise.numerics.schemes import LEVELS
from dotwise.ops.conv import pointwise
from dotwise.ops.conv.lookup import route_of
from tests.ops.conv.support import Layer, assert_right
from tests.ops.conv.test_route import routes, ways
from tests.support import INF, NAN


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("is_hostile", [False, True])
def test_the_sum_of_each_images_product_is_within_the_bound(levels, transposed, is_hostile):
    layer = Layer((3, 24, 12, 13), 40, 1, 1, 0, transposed=transposed)
    input, _, _, grad = tensors = layer.draw(levels)
    if is_hostile:
        input[0, :, 0, 0], grad[0, :, 0, 0], input[1, 2, 3, 4], grad[2, 5, 0, 0] = 1e20, 0, INF, NAN
    given = layer.arguments(*tensors)[1]
    route = route_of(given, "highest")
    problem = route.steps[1].problem
    product = pointwise.find_route(problem, LEVELS["highest"], route.machine)
    assert product.shape[0] == 3
    found = pointwise.build(problem, product, None, input.get_device())(*given.operands(problem.kind), None)
    assert found.stride() == problem.weight.strides
    exact = layer.passes(*(x.cpu().double() for x in tensors))
    assert_right([exact[0].float(), exact[1].float(), found], layer, tensors)


def test_a_level_takes_it_for_large_images_even_where_cublas_would_be_as_fast():
    assert ways(Layer((128, 64, 56, 56), 256, 1, 1, 0), None, False)[2] == "product"


@pytest.mark.parametrize(("side", "precision"), [(14, None), (56, "fp16x3")])
def test_it_is_not_taken_where_the_products_outweigh_the_images_or_by_a_scheme(side, precision):
    step = routes(Layer((64, 512, side, side), 1024, 1, 1, 0), precision, False)[1].steps[1]
    assert (step.way, step.choice.rules.product) == ("kernels", None)
