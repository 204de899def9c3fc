"""Passes that run as plain products: a weight gradient for each image, and a layer of patches."""

import pytest

pytest.importorskip("triton", minversion="3.6")

from dotwise.numerics.schemes import LEVELS
from dotwise.ops.conv import pointwise
from dotwise.ops.conv.lookup import route_of
from tests.ops.conv.support import LAYOUTS, Layer, assert_right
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


@pytest.mark.parametrize(
    ("layer", "layout"),
    [
        (Layer((3, 3, 59, 50), 20, (8, 7), (8, 7), 0), "first"),
        (Layer((3, 3, 56, 56), 20, 8, 8, 0), "last"),
        (Layer((9, 2, 4, 17, 18), 12, (2, 4, 8), (2, 4, 8), 0), "last, with gaps"),
        (Layer((5, 1, 4000), 12, 130, 130, 0), "gaps"),
    ],
    ids=["leftover pixels", "channels last", "video", "audio"],
)
def test_a_layer_of_patches_is_within_the_bound_and_has_pytorchs_strides(levels, layer, layout):
    tensors = layer.draw(levels, LAYOUTS[layout])
    tensors[0][0, 0, ..., -1], tensors[1] = INF, tensors[1].clone()
    results = [x.float() for x in layer.passes(*(x.cpu().double() for x in tensors))[:3]]
    for number, given in zip((0, 2), layer.arguments(*tensors), strict=True):
        route = route_of(given, "highest")
        problem, bias = route.steps[-1].problem, given.bias
        product = pointwise.find_route(problem, LEVELS["highest"], route.machine)
        launch = pointwise.build(
            problem, product, None if number else bias.stride(0), given.input.get_device()
        )
        results[number] = launch(*given.operands(problem.kind), bias)
        assert results[number].stride() == problem.tensors[2].strides
    assert_right(results, layer, tensors)


def test_a_level_takes_a_vision_transformers_first_layer_as_products():
    patches = Layer((128, 3, 224, 224), 768, 16, 16, 0)
    assert ways(patches, None, False)[::2] == ways(patches, "highest", True)[::2] == ["product"] * 2
    assert "product" not in ways(patches._replace(stride=8), None, False)
