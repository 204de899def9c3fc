"""Jobs of drawn shapes for a described H100. They are made in the compiling process, which has Gluon."""

import gc
import itertools
import random
from types import SimpleNamespace
from unittest.mock import patch

import torch

from dotwise.hardware import devices
from dotwise.ops.attention import launches as attention
from dotwise.ops.attention.layout import describe_layout
from dotwise.ops.attention.operands import Operands, Saved, result_layouts
from dotwise.ops.attention.route import Request
from dotwise.ops.conv import launches as conv
from dotwise.ops.conv.lookup import route_on
from dotwise.ops.gemm import launches as gemm
from dotwise.ops.gemm.lookup import find_route_on
from dotwise.ops.gemm.problem import Epilogue
from dotwise.runtime import fallback, variants
from tests.ops.conv.support import LAYOUTS, Layer

H100 = devices.usual_card("sm_90")


def empty(*shape):
    return torch.empty(shape, device="meta")


def size(draw, least, most):
    """Sizes are spread evenly in their logarithm, and half of them are multiples of 32."""
    found = int(least * (most / least) ** draw.random())
    return found if draw.random() < 0.5 else -(-found // 32) * 32


def products(draw, widths=None):
    while True:
        m, (n, k) = size(draw, 64, 2**17), widths or (size(draw, 64, 2**14), size(draw, 128, 2**15))
        batch = () if widths else draw.choice(((), (), (draw.randint(2, 9),)))
        a, b = (
            empty(*batch, x, y) if draw.random() < 0.5 else empty(*batch, y, x).mT
            for x, y in ((m, k), (k, n))
        )
        if (route := find_route_on(a, b, draw.choice((None, "high")), H100)).plan:
            epilogue = draw.choice((Epilogue(), Epilogue((0, 0, 1))))
            yield gemm.Job(route.problem, route.plan, route.shape, epilogue=epilogue)


def layers_of_one_width(draw):
    return products(draw, (512, 512))


def attentions(draw):
    while True:
        batch, queries, keys = draw.randint(1, 64), size(draw, 64, 4096), size(draw, 64, 4096)
        query, key = (empty(batch, x, 12, 64).transpose(1, 2) for x in (queries, keys))
        mask = draw.choice((None, empty(batch, 1, 1, keys).bool()))
        x = Operands(query, key, key, mask, causal=mask is None and draw.random() < 0.5)
        route = Request(
            x.problem(), torch.device("cuda"), None, "ieee", None, False, True, "fused", card=H100
        )
        if (route := route.route()).plan:
            inputs, saved = (
                [query, key, key, query if mask is None else mask, query],
                Saved(*[query] * 3, False),
            )
            for each, more in ((route, None), (route.back(False), saved)):
                problem, layouts = each.request.problem, tuple(result_layouts(x, more, True))
                layout = describe_layout(problem, [*inputs, *(more or ())[:3]], True)
                yield attention.Job(problem, layout, each.plan, None, layouts)


def convolutions(draw):
    while True:
        input = draw.randint(1, 64), draw.choice((64, 128, 256)), size(draw, 8, 200), size(draw, 8, 200)
        layer = Layer(input, draw.choice((64, 256)), 3, draw.choice((1, 1, 2)))
        for given in layer.arguments(*layer.draw("meta", LAYOUTS[draw.choice(("first", "last"))])):
            route = route_on(given, "highest", H100)
            bias_stride = route.request.layer.bias_stride
            yield from (conv.Job(x.problem, x.plan, bias_stride) for x in route.steps if x.way == "kernels")


def _no_probe(job):
    raise AssertionError("nothing is built, so nothing needs a self-check")


def _without_compiling(built):
    def build(launches, *_):
        built.append(None)
        return SimpleNamespace(launches=launches)

    fallback.forget_routes()
    return patch("dotwise.runtime.selfcheck.build", build)


def compare_with_launches(jobs, count):
    """Hold each job's pipeline to the job's own launches, and return how many variants were built."""
    with _without_compiling(built := []):
        for job in itertools.islice(jobs(random.Random(0)), count):
            pipeline, launches = variants.find_pipeline(job, -1, _no_probe), job.launches()
            shared = pipeline.variant.launches
            assert pipeline.sizes == launches.sizes(-1), job
            assert shared.binaries == launches.binaries, job
            assert shared.has_small_descriptor == launches.has_small_descriptor, job
            assert [[x for x, _ in step.buffers] for step in shared.steps] == [
                [x for x, _ in step.buffers] for step in launches.steps
            ]
            assert list(shared.scratch) == list(launches.scratch)
    return len(built)


def count_objects(*counts):
    """Return how many objects Python holds after each further count of products with new shapes."""
    found, rows = [], itertools.count(20_000)
    with _without_compiling([]):
        for count in counts:
            for m in itertools.islice(rows, count):
                route = find_route_on(empty(m, 512), empty(512, 512), None, H100)
                variants.find_pipeline(gemm.Job(route.problem, route.plan, route.shape), -1, _no_probe)
            gc.collect()
            found.append(len(gc.get_objects()))
    return found
