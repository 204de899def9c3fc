from torch.nn.functional import scaled_dot_product_attention as attend

from tests.first_rule import Case, check, each_way, randn


def heads(*counts, length=1024):
    return lambda: [randn(2, length, count, 32).transpose(1, 2) for count in counts]


CASES = {
    "causal": Case(lambda *x: attend(*x, is_causal=True), heads(16, 16, 16, length=2048)),
    "bias": Case(attend, lambda: [*heads(32, 32, 32)(), randn(1, 32, 1024, 1024)]),
    "grouped": Case(lambda *x: attend(*x, enable_gqa=True), heads(32, 8, 8)),
}


@each_way(CASES)
def test_attention_is_never_less_right_than_pytorch(fast, name, way):
    check(CASES[name], way)
