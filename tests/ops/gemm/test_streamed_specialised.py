"""What is particular to the streamed kernel in Gluon: its descriptors and its lasting programs."""

import pytest
import torch

import dotwise
from dotwise.testing import assert_matmul_close
from tests.support import DEVICE, LAYOUTS, assert_same_bits, built, get_plan, launched, run_plan, setting


def growing(*shape):
    """Rows whose scale changes many times along K, each at its own places."""
    return (
        torch.randn(shape, device=DEVICE)
        * torch.rand(shape, device=DEVICE).mul(12 / shape[-1]).cumsum(-1).exp2()
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("hopper", "streamed"),
        ("hopper-swapped", "swapped"),
        ("hopper-short", "streamed-short"),
        ("hopper-wide", "streamed"),
        ("hopper-192-swapped", "swapped"),
    ],
)
def test_the_gluon_kernel_has_the_bits_of_the_plain_streamed_kernel(name, plain):
    a, b = growing(3, 1304, 328), growing(2056, 328).T
    result, pipeline = built(a, b, get_plan(name))
    assert "dotwise_streamed_specialised" in launched(pipeline)
    assert pipeline.variant.direct
    assert_same_bits(result, run_plan(get_plan(plain), a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [8, 328])
def test_with_both_split_each_column_keeps_its_own_scale_from_tile_to_tile(k):
    a, b = growing(3, 1304, k), growing(3, 2056, k).mT
    b *= torch.randint(-40, 40, (3, 1, 2056), device=DEVICE).exp2()
    result = run_plan(get_plan("hopper-both"), a, b)
    assert_matmul_close(result, a, b, precision="fp16x3")
    for _ in range(20):
        assert_same_bits(run_plan(get_plan("hopper-both"), a, b), result)


BATCHES = {
    "heads": lambda: torch.randn(200, 4, 264, device=DEVICE).transpose(0, 1),
    "windows": lambda: torch.randn(224, 264, device=DEVICE).unfold(0, 200, 8).mT,
    "repeated": lambda: torch.randn(200, 264, device=DEVICE).expand(4, -1, -1),
    "among-nan": lambda: torch.full((4, 208, 272), torch.nan, device=DEVICE)[:, 4:204, 4:268].normal_(),
}


@pytest.mark.gpu
@pytest.mark.parametrize("batch", BATCHES)
def test_the_gluon_kernel_reads_a_batch_in_any_order_and_nothing_beside_it(batch):
    x, plan = BATCHES[batch](), get_plan("hopper-both-split-k")
    for a, b in (
        (x, torch.randn(4, 136, 264, device=DEVICE).mT),
        (torch.randn(4, 136, 264, device=DEVICE), x.mT),
    ):
        assert_matmul_close(run_plan(plan, a, b), a, b, precision="fp16x3")


@pytest.mark.gpu
def test_one_pipeline_follows_its_operands_to_new_addresses():
    pairs = torch.randn(3, 2, 512, 512, device=DEVICE)
    _, pipeline = built(pairs[0, 0], pairs[0, 1].T, get_plan("hopper-both"))
    assert pipeline.variant.direct
    for a, b in pairs:
        assert_matmul_close(pipeline((a, b.T, a), (1.0, 1.0))[0], a, b.T, precision="fp16x3")


@pytest.mark.gpu
def test_a_tiny_second_operand_is_still_launched_directly():
    a, b = torch.randn(1000, 128, device=DEVICE), torch.randn(8, 128, device=DEVICE).T
    result, pipeline = built(a, b, get_plan("hopper"))
    assert pipeline.variant.direct
    assert_matmul_close(result, a, b, precision="fp16x3")


@pytest.mark.gpu
@pytest.mark.parametrize("obstacle", ["offset", "storage"])
def test_an_operand_that_is_out_of_line_takes_the_route_that_explain_gives(fast, obstacle):
    a, b = torch.randn(32768, 1024, device=DEVICE), torch.randn(1024, 128, device=DEVICE)
    assert "in registers" in str(dotwise.explain(a, b))
    if obstacle == "offset":
        a = LAYOUTS["offset"](a)
    else:
        # Its storage, not its offset, is out of line.
        a = torch.from_dlpack(torch.randn(1 + a.numel(), device=DEVICE)[1:].view(a.shape))
    with setting("high"):
        assert "both operands split beforehand" in str(dotwise.explain(a, b, precision="highest"))
        assert_matmul_close(dotwise.matmul(a, b, precision="highest"), a, b, precision="highest")
    expected = a @ b if dotwise.explain(a, b).route == "torch" else dotwise.matmul(a, b, precision="fp16x3")
    assert_same_bits(dotwise.matmul(a, b), expected)
