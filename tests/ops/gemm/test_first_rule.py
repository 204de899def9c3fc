import torch
from torch.nn.functional import linear

from tests.first_rule import Case, check, each_way, randn

CASES = {
    "linear": Case(lambda *x: linear(*x), lambda: [randn(4096, 4096), randn(4096, 4096), randn(4096)]),
    "batched": Case(torch.bmm, lambda: [randn(16, 1024, 512), randn(16, 512, 1024)]),
    "skinny": Case(torch.mm, lambda: [randn(128, 8192), randn(8192, 4096)], gradients=False),
    "one sign": Case(torch.mm, lambda: [randn(4096, 4096).abs(), randn(4096, 4096).abs()], gradients=False),
    "complex": Case(torch.mm, lambda: list(torch.view_as_complex(randn(2, 2048, 2048, 2))), gradients=False),
}


@each_way(CASES)
def test_a_product_is_never_less_right_than_pytorch(fast, name, way):
    check(CASES[name], way)
