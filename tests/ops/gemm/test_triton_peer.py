import pytest
import torch

from dotwise.testing import assert_matmul_close


@pytest.mark.parametrize("descriptors", [False, True])
def test_both_ways_of_loading_give_the_product(kernels, descriptors):
    from dotwise.ops.gemm import triton_peer

    a, b = torch.randn(2, 70, 67, device=kernels), torch.randn(2, 67, 65, device=kernels)
    assert_matmul_close(
        triton_peer.matmul(a, b, "ieee", triton_peer.TILES[-1], descriptors), a, b, precision="ieee"
    )
