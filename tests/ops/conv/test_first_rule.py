from torch.nn import functional

from tests.first_rule import Case, check, each_way, randn
from tests.ops.conv.support import channels_last

CASES = {
    "3x3": Case(
        lambda *x: functional.conv2d(*x, padding=1),
        lambda: [randn(16, 512, 32, 32), randn(512, 512, 3, 3), randn(512)],
    ),
    "strided, channels last": Case(
        lambda *x: functional.conv2d(*x, stride=2, padding=1),
        lambda: [channels_last(randn(16, 256, 48, 48)), channels_last(randn(512, 256, 3, 3))],
    ),
    "transposed": Case(
        lambda *x: functional.conv_transpose1d(*x, stride=2),
        lambda: [randn(8, 512, 2048), randn(512, 256, 4)],
    ),
    "grouped": Case(
        lambda *x: functional.conv2d(*x, padding=1, groups=8),
        lambda: [randn(16, 512, 32, 32), randn(512, 64, 3, 3)],
        routed=False,
    ),
    "few filters, whose gradient cuDNN keeps out of TF32": Case(
        lambda *x: functional.conv2d(*x, padding=1),
        lambda: [randn(64, 512, 32, 32), randn(64, 512, 3, 3)],
        routed=False,
    ),
    "volume": Case(
        lambda *x: functional.conv3d(*x, padding=1),
        lambda: [randn(4, 128, 16, 16, 16), randn(128, 128, 3, 3, 3)],
        routed=False,
    ),
}


@each_way(CASES)
def test_it_is_never_less_right_than_pytorch(fast, name, way):
    check(CASES[name], way)
