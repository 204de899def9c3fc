"""Record this GPU's dots on awkward values, and hold the emulator against them.

    python scripts/record_dot.py              # exits with 1 if any bit differs
    python scripts/record_dot.py --save FILE  # keeps the recording too

A GPU that has no model is held against each of the others'.
"""

import argparse
import sys
from collections.abc import Iterator

import numpy as np
import torch
import triton
import triton.language as tl

from dotwise import emulate
from dotwise.emulate.targets import MODELLED_TARGETS
from dotwise.emulate.units import accumulate
from dotwise.hardware import devices
from dotwise.language import tl_dot
from dotwise.numerics.schemes import BF16, DOT_SCHEMES, FP16, FP32, Format

M, N, K = 64, 16, 32
KINDS = ("ties", "inf-nan", "overflow", "zeros", "subnormal-in", "subnormal-out", "cancellation", "wide")
DTYPES = {FP32: torch.float32, FP16: torch.float16, BF16: torch.bfloat16}
# The operands' format, and the precision. The last sums in float16, which a bare `tl.dot` can.
MODES = {name: (FP32, name) for name in DOT_SCHEMES} | {
    "bf16": (BF16, "ieee"),
    "fp16": (FP16, "ieee"),
    "fp16-sums": (FP16, "ieee"),
}
# Rows of a tile. Triton has other instructions for the larger one on some GPUs.
HEIGHTS = (16, 64)

Recording = dict[str, np.ndarray]


def draw(kind: str, format: Format, random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """A, B and C. Rows of A hold from one value to K, so that simple cases stand beside crowded ones."""
    least, most = format.min_exponent, 1 - format.min_exponent

    def values(shape: tuple[int, int], low: int, high: int, bits: int = format.bits) -> np.ndarray:
        digits = random.integers(2 ** (bits - 1), 2**bits, shape) * 2.0 ** (1 - bits)
        return random.choice([-1, 1], shape) * digits * 2.0 ** random.integers(low, high + 1, shape)

    def sprinkle(x: np.ndarray, share: float, *special: float) -> np.ndarray:
        return np.where(random.random(x.shape) < share, random.choice(special, x.shape), x)

    a, b, c = values((M, K), -1, 1), values((K, N), -1, 1), values((M, N), -1, 1, FP32.bits)
    if kind == "ties":
        # Products of about half of C's last place, and in every other row ties of the operands' roundings.
        a, b = values((M, K), -13, -11, 2), values((K, N), -13, -11, 1)
        for first, bits in zip((1, 3, 5, 7), (9, 12, 18, 23), strict=True):
            a[first::8] = values((M // 8, K), -1, 1, min(bits, format.bits))
        b[:, ::4], c[1::2] = values((K, N // 4), 0, 0, 1), 0
    elif kind == "inf-nan":
        special = (np.inf, -np.inf, np.inf, -np.inf, np.nan)
        a, b, c = sprinkle(a, 0.06, *special), sprinkle(b, 0.006, *special), sprinkle(c, 0.1, *special)
        b = sprinkle(b, 0.2, 0.0, 1.0, 2.0 ** (least - format.bits + 1))
    elif kind == "overflow":
        largest = [(2 - 2.0 ** (1 - bits)) * 2.0**most for bits in (format.bits, 8, min(format.bits, 12))]
        a, b = sprinkle(values((M, K), most - 2, most), 0.1, *largest), values((K, N), -2, 1)
        b[:, :4] *= 2.0**-24 if format != FP16 else 2.0**-11
        c = sprinkle(c * 2.0 ** (most - 1), 0.4, *np.array([1, -1]) * np.finfo(np.float32).max, largest[0])
    elif kind == "zeros":
        a, b = sprinkle(values((M, K), 0, 0, 1), 0.5, 0.0, -0.0), values((K, N), 0, 0, 1)
        a[::2], b[:, :4], c = (
            np.abs(a[::2]) * 0,
            -np.abs(b[:, :4]),
            sprinkle(np.sign(c), 0.7, 0.0, -0.0, -0.0),
        )
        # A zero meets a large value, and must not take part in the alignment.
        a[1::4] *= 2.0**least * 1.2345678
        a[:, 0], b[0], b[1:, 8:] = 0, b[0] * 2.0**most, values((K - 1, N - 8), -12, -8)
    elif kind == "subnormal-in":
        a, b, c = values((M, K), least - format.bits, least + 2), values((K, N), most - 6, most), c * 2.0**-16
    elif kind == "subnormal-out":
        low = max(-78, least - 4)
        a, b, c = values((M, K), low, low + 8), values((K, N), low, low + 8), values((M, N), -149, -124, 24)
        b[:, :4], a[::4], c = b[:, :4] * 2.0**6, a[::4] * 2.0**-5, sprinkle(c, 0.5, 0.0, -0.0)
    elif kind == "cancellation":
        a[:, 1::2], b[1::2] = -a[:, ::2], b[::2]
        a[:, 2::4] *= 2.0**-10
        a[:, 3::4] = values((M, K // 4), -14, -9)
    elif kind == "wide":
        a, b, c = values((M, K), -12, 6), values((K, N), -12, 6), values((M, N), -20, 12, FP32.bits)
    if kind != "cancellation":
        a = np.where(random.random((M, K)).argsort() < 2 ** random.integers(0, 6, (M, 1)), a, 0)
    a, b = (torch.from_numpy(x).to(DTYPES[format]).float().numpy() for x in (a, b))
    if kind == "cancellation":
        c[::2] = -(a.astype(np.float64) @ b)[::2]
    if kind == "inf-nan" and format == FP32:
        # NaNs whose payload a cut to TF32 removes, and a rounding carries out of.
        a.view(np.uint32)[:4, 5] = [0x7F800001, 0xFF801000, 0x7FFFFFFF, 0xFFFFF000]
    return a, b, c.astype(np.float32)


def make_inputs(copies: int) -> Recording:
    """Each array holds one matrix for each kind, and then the next copy of them."""
    random, recording = np.random.default_rng(0), {}
    for format in DTYPES:
        cases = [draw(kind, format, random) for kind in KINDS * copies]
        for name, matrices in zip("abc", zip(*cases, strict=True), strict=True):
            recording[f"{format.name}.{name}"] = np.stack(matrices)
    return recording


def operands(recording: Recording, mode: str) -> Iterator[torch.Tensor]:
    format = MODES[mode][0]
    dtypes = DTYPES[format], DTYPES[format], torch.float16 if mode == "fp16-sums" else torch.float32
    return (
        torch.from_numpy(recording[f"{format.name}.{x}"]).to(t) for x, t in zip("abc", dtypes, strict=True)
    )


@triton.jit
def one_dot(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    out: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    HEIGHT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    matrix = tl.program_id(0)
    rows = matrix * M + tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns, ks = tl.arange(0, N)[None, :], tl.arange(0, K)
    x, y = tl.load(a + rows * K + ks[None, :]), tl.load(b + (matrix * K + ks[:, None]) * N + columns)
    start = tl.load(c + rows * N + columns)
    if start.dtype == tl.float16:
        total = tl.dot(x, y, start, out_dtype=tl.float16)  # noqa: TID251
    else:
        total = tl_dot(x, y, PRECISION, start)
    tl.store(out + rows * N + columns, total)


def run(recording: Recording, mode: str, height: int, device: torch.device) -> np.ndarray:
    a, b, c = (x.to(device) for x in operands(recording, mode))
    out = torch.empty_like(c)
    one_dot[len(a), M // height](a, b, c, out, M, N, K, height, MODES[mode][1])
    return out.float().cpu().numpy()


def emulated(recording: Recording, mode: str, target: str) -> np.ndarray:
    a, b, c = operands(recording, mode)
    unit = MODELLED_TARGETS[target].unit
    if unit is None:
        # Triton widens the operands, and uses no tensor core.
        a, b = a.float(), b.float()
    elif mode == "fp16-sums" and unit.adding == "truncating":
        with np.errstate(all="ignore"):
            return accumulate(unit, FP16, a.float().numpy(), b.mT.float().numpy(), c.numpy()).astype(
                np.float32
            )
    return emulate.matmul(a, b, c, target=target, precision=MODES[mode][1]).to(c.dtype).float().numpy()


def differences(recording: Recording, mode: str, target: str) -> np.ndarray:
    """How many results differ, by tile height and kind. Any NaN equals any other."""
    seen, expected = recording[mode], emulated(recording, mode, target)[..., None]
    wrong = (seen.view(np.int32) != expected.view(np.int32)) & ~(np.isnan(seen) & np.isnan(expected))
    return wrong.reshape(-1, len(KINDS), M * N, len(HEIGHTS)).sum((0, 2)).T


def report(recording: Recording, target: str) -> bool:
    each = recording["ieee"][..., 0].size // len(KINDS)
    print(f"\nResults that differ from the model of {target}, of {each} each:")
    print(f"{'':10} rows", *KINDS, sep="  ")
    found = {mode: differences(recording, mode, target) for mode in MODES}
    for mode, table in found.items():
        for height, counts in zip(HEIGHTS, table, strict=True):
            cells = (f"{count:{len(kind)}}" for kind, count in zip(KINDS, counts, strict=True))
            print(f"{mode:10} {height:4}", *cells, sep="  ")
    return not any(table.any() for table in found.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--save", metavar="FILE", help="write the recording, as .npz")
    parser.add_argument("--copies", type=int, default=1, help="draw this many matrices of each kind")
    options = parser.parse_args()
    place = devices.locate(None)
    if (target := place.target()) is None:
        parser.error("there is no GPU to record")

    recording, device = make_inputs(max(options.copies, 1)), torch.device(place.type)
    recording |= {mode: np.stack([run(recording, mode, h, device) for h in HEIGHTS], -1) for mode in MODES}
    card = getattr(torch, place.type).get_device_name()
    about = f"{card}, {target.name}, PyTorch {torch.__version__}, Triton {triton.__version__}"
    if options.save:
        np.savez_compressed(options.save, about=about, **recording)
    print(about)
    names = [target.name] if target.name in MODELLED_TARGETS else MODELLED_TARGETS
    matching = [name for name in names if report(recording, name)]
    print(f"\nEvery bit is as modelled for {', '.join(matching)}." if matching else "\nNo model matches.")
    sys.exit(not matching)


if __name__ == "__main__":
    main()
