"""`tl_dot` at a level: the dot that it takes, and the bound that it keeps on every kind of value."""

import pytest
import torch

from dotwise import emulate
from dotwise.hardware import TARGETS, Dot, toolchain
from dotwise.hardware.dot_plan import plan_dot
from dotwise.numerics.schemes import LEVELS, TILE_PRODUCT_LIMIT, TILE_VALUE_LIMIT
from dotwise.testing import assert_matmul_close
from tests.language import compiling
from tests.language.cases import EPILOGUES, Case
from tests.language.running import check, dot
from tests.support import GPU, INF, LARGEST, NAN, assert_same_bits, assert_within_hosts_bound

pytestmark = [pytest.mark.oldest_triton, pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")]
N = 32


def normal():
    return torch.randn(2, N, N)


def against_each_other(spread):
    a, b = normal()
    scales = 2.0 ** torch.linspace(-spread, spread, N).round()
    return a * scales, b / scales[:, None]


def with_one(value):
    a, b = torch.randn(N, N), torch.eye(N)
    a[3, 5] = value
    return a, b


def outlier_meeting_a_zero():
    a, b = normal()
    a *= 2.0**-135
    a[:, 0], b[0] = 1, 0
    return a, b * 2.0**40


def under(limit):
    return torch.tensor(limit).nextafter(torch.tensor(0.0))


VALUES = {
    "normal": normal,
    "positive": lambda: torch.rand(2, N, N) + 1,
    "subnormals by large values": lambda: normal() * torch.tensor([2.0**-140, 2.0**60])[:, None, None],
    "subnormal results": lambda: normal() * 2.0**-70,
    "an outlier meeting a zero": outlier_meeting_a_zero,
    "scaled against each other": lambda: against_each_other(30),
    "scaled against each other to the ends": lambda: against_each_other(120),
    "just under the limit of a value": lambda: (
        torch.full((N, N), under(TILE_VALUE_LIMIT)),
        torch.eye(N) / 2**40,
    ),
    "just under the limit of a product": lambda: (
        torch.full((N, N), under(TILE_PRODUCT_LIMIT)),
        torch.ones(N, N),
    ),
    "over the limit of a product": lambda: torch.rand(2, N, N) * 2.0**40,
    "the least float": lambda: with_one(-LARGEST),
    "inf": lambda: with_one(INF),
    "nan": lambda: with_one(NAN),
    "nan beside the largest float": lambda: (with_one(NAN)[0] + with_one(LARGEST)[0].T, torch.eye(N)),
}


@pytest.fixture
def hopper(request):
    """The name of the GPU, or sm_90 on the emulator."""
    if toolchain.interpreting():
        request.getfixturevalue("emulating")("sm_90")
        return "sm_90"
    return GPU or pytest.skip("needs a GPU that the emulator knows")


@pytest.mark.parametrize("kind", VALUES)
def test_highest_keeps_float32s_bound_on_every_kind_of_value_with_the_emulators_bits(hopper, kind):
    a, b = VALUES[kind]()
    for x, y in ((a, b), (b.T, a.T)):
        actual = dot(x, y, "highest")
        assert_within_hosts_bound(actual, x, y, "ieee")
        assert_matmul_close(actual, x, y, precision="highest", target=hopper)
        expected = emulate.matmul(x, y, target=hopper, precision="highest")
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["subnormals by large values", "the least float"])
def test_tritons_own_six_products_fail_those_values(hopper, kind):
    a, b = VALUES[kind]()
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_within_hosts_bound(dot(a, b, "bf16x6"), a, b, "ieee")


def test_tiles_with_huge_values_get_the_bits_of_ieee(hopper):
    a, b, acc = torch.randn(3, 2, N, N) * 2.0**50
    assert_same_bits(dot(a, b, "highest", acc), dot(a, b, "ieee", acc))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("target", ["sm_90", "sm_89", "gfx942", "gfx950", "pvc"])
def test_at_each_level_one_inf_stays_in_its_channel_and_the_least_float_stays_finite(
    interpret_as, target, level
):
    interpret_as(target)
    weights, values = torch.rand(64, 64) + 0.5, torch.randn(64, 64)
    values[7, 9] = INF
    assert torch.equal(dot(weights, values, level).isinf(), (torch.arange(64) == 9).expand(64, 64))
    assert dot(torch.eye(64) * -LARGEST, torch.eye(64), level).isfinite().all()


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "tile", [(1, 1, 1), (16, 16, 8), (64, 8, 16), (16, 16, 64), (64, 64, 16), (32, 64, 256)], ids=str
)
def test_a_level_keeps_its_bound_on_any_tile(level, tile):
    check(Case(*tile, level, acc="fp32"))
    check(Case(*tile, level, out="bf16", batch=2 if tile[2] < 256 else None))


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(("tile", "warps", "layout"), [((64, 64, 64), 4, "rc"), ((128, 64, 32), 8, "cc")])
def test_highest_meets_every_epilogue(tile, warps, layout, epilogue):
    check(Case(*tile, "highest", warps=warps, layout=layout, epilogue=epilogue))


def test_a_level_changes_nothing_for_16_bit_operands():
    a, b = normal().half()
    assert_same_bits(dot(a, b, "medium"), dot(a, b, "ieee"))


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950", "gfx1100"])
def test_each_level_compiles_to_the_instruction_that_its_plan_names(compiler, target):
    entry, triton = TARGETS[target], toolchain.table_version()
    for name, level in LEVELS.items():
        planned = plan_dot(entry, triton, "fp32", level, Dot(64, 16, 32)).instruction(entry, triton)
        found = compiler(compiling.instructions, target, Case(64, 16, 32, name, acc="fp32"))
        assert found == ({planned.name} if planned else set()), name
