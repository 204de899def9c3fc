"""The seconds that cuDNN takes for a pass of a convolution, as fitted on Hopper.

Its time for like layers varies several times over, with the method that it picks. A route takes it at its
best, so that a close call is left to it.

fprop is the forward pass, dgrad the input's gradient, and wgrad the weight's. A problem's `images` describe
its two operands and its result, and its `k` is the length of each sum. Rates are those of one SM.
`TORCH_START` is the time of PyTorch's kernel on the smallest problem.
"""

from math import ceil, inf, prod, sqrt

from dotwise.hardware import Gpu, Rates
from dotwise.ops.conv.problem import Pass, Problem
from dotwise.runtime.cost import TORCH_START
from dotwise.runtime.shapes import round_up

DIRECT = {Pass.FPROP: 0.85, Pass.DGRAD: 0.85, Pass.WGRAD: 0.72}
"""The share of a card's float32 rate that cuDNN's implicit GEMM reaches at best, its traffic aside."""
SPREADING = 1.3
"""How much longer cuDNN takes for dgrad with a stride."""
UNMET_TAPS = 0.7
"""The share of their time that dgrad spends on taps which meet no output."""
COLUMNS, MOST_IDLE = 32, 10
"""The fewest filters in cuDNN's tiles, and how many times longer fewer filters make it take at most."""
VOLUMES, VOXEL = 1.5, 1.2e-9
"""How much longer cuDNN takes for wgrad in three dimensions, and its least time for each voxel."""
TF32 = {False: 0.94, True: 0.54}
"""The share of the TF32 rate that cuDNN reaches. The key tells whether the pass is wgrad."""
TURNING = 1.8
"""For TF32, cuDNN copies channels last and back, which takes this many times the bytes of a pass."""
WINOGRAD_TILE, WINOGRAD_WEIGHTS = 4, 6
"""The side of Winograd's output tiles, and how many times the weight's bytes that method moves."""
FFT_SIDES, FFT_TAPS, FFT_SLOWNESS = {1: 256, 2: 32, 3: 16}, 16, 2
"""The side of cuDNN's FFT tiles by dimensions, the fewest taps for which it pays, and its time over the
ideal."""
TRANSFORMED_IMAGES, TRANSFORMED_LARGE = 1.3, 2
"""How much longer both transforms take for images, and for a large filter's gradient over several tiles."""
USUAL_SLOWDOWN, USUALLY_VOLUMES = 1.1, 3
"""For a prediction, cuDNN's usual time over its best, and the same for wgrad in three dimensions."""
SMALL_CHANNELS, SMALL_SIDE = 256, 64
"""A layer with at most this many channels, and images of at most this side, counts as small."""
FLOAT64_SLOWDOWN = 4
"""How many times as long cuDNN takes in float64."""
TF32_CHANNELS = 128
"""With fewer channels or filters, cuDNN does not always use TF32 where it may."""

# The rest are counted in the FLOPs of plain FMA that would take as long.
NATIVE = {Pass.FPROP: (230, 24), Pass.DGRAD: (400, 22), Pass.WGRAD: (0, 68)}
"""What PyTorch's own depthwise kernels take for each value of their images, and for each tap of a value."""
NATIVE_PLANE = 5000
"""What PyTorch's depthwise wgrad takes for each tap of each channel of each image, however small."""
TUNED_TAPS, TUNED_TAP, STRIDED = 25, 15, 1.4
"""cuDNN takes depthwise layers with channels last. It has tuned kernels for up to this many taps, with a time
for each tap, and a factor for dgrad with a stride."""
UNTUNED_TAP = {Pass.FPROP: 20, Pass.DGRAD: 20, Pass.WGRAD: 150}
"""What cuDNN takes for each tap of a larger depthwise filter, in each pass."""
FEW_CHANNELS, FEW_TILE, FEW_TERM = 64, 32, 5.4
"""With so few channels or filters, cuDNN's wgrad takes a time for each product of tiles with this side."""


def surely_takes_tf32(problem: Problem) -> bool:
    """Return whether cuDNN has used TF32, when allowed to, for every measured pass of this kind.

    For the other kinds it picks a float32 method now and then, by rules that it does not publish. On an
    H200 it did so in one of 25 passes. A GPU test holds it to this answer.
    """
    rank = len(problem.window.stride)
    if problem.window.groups > 1 or rank > 2 or min(problem.weight.shape[:2]) < TF32_CHANNELS:
        return False
    return problem.taps == 1 or problem.kind is Pass.FPROP or (problem.kind is Pass.DGRAD and rank == 2)


def torch_time(problem: Problem, tf32: bool, gpu: Gpu) -> float:
    """Return cuDNN's seconds at its best."""
    rates, traffic = gpu.rates, problem.bytes / gpu.rates.memory
    if problem.is_depthwise:
        return TORCH_START / 2 + max(_depthwise_work(problem) / rates.fp32, traffic) / gpu.sms
    seconds = min(_directly(problem, gpu), _by_transforms(problem, rates))
    if tf32:
        arithmetic = problem.flops / (TF32[problem.kind is Pass.WGRAD and problem.taps > 1] * rates.tf32)
        turns = problem.taps > 1 and problem.images[2].channel_stride != 1
        seconds = min(seconds, arithmetic + TURNING * traffic if turns else max(arithmetic, traffic))
    return TORCH_START + seconds / gpu.sms


def likely_time(problem: Problem, tf32: bool, gpu: Gpu) -> float:
    """Return cuDNN's likely seconds.

    It transforms small layers about half of the time, and large ones seldom.
    """
    best, (a, _, out) = torch_time(problem, tf32, gpu), problem.images
    if tf32 or problem.is_depthwise:
        return USUAL_SLOWDOWN * best
    if problem.kind is Pass.WGRAD:
        return (USUALLY_VOLUMES if len(problem.window.stride) == 3 else USUAL_SLOWDOWN) * best
    direct = TORCH_START + _directly(problem, gpu) / gpu.sms
    small = max(a.channels, out.channels) <= SMALL_CHANNELS and max(a.sizes) <= SMALL_SIDE
    return USUAL_SLOWDOWN * (sqrt(best * direct) if small else direct)


def unrouted_time(flops: float, values: int, itemsize: int, gpu: Gpu) -> float:
    """Return PyTorch's seconds in a dtype of 16 or of 64 bits."""
    rates = gpu.rates
    rate = TF32[True] * rates.fp16 if itemsize < 4 else rates.fp32 / FLOAT64_SLOWDOWN
    return TORCH_START + max(flops / rate, values * itemsize / rates.memory) / gpu.sms


def _depthwise_work(problem: Problem) -> float:
    """Return what PyTorch takes for a depthwise pass, in the FLOPs of plain FMA that take as long."""
    kind, taps = problem.kind, problem.taps
    values = prod((problem.input if kind is Pass.DGRAD else problem.output).shape)
    if problem.input.strides[1] == 1 and len(problem.window.stride) > 1:
        is_strided = kind is Pass.DGRAD and max(problem.window.stride) > 1
        return values * taps * (TUNED_TAP * STRIDED**is_strided if taps <= TUNED_TAPS else UNTUNED_TAP[kind])
    planes = prod(problem.output.shape[:2]) * taps * NATIVE_PLANE * (kind is Pass.WGRAD)
    return values * (NATIVE[kind][0] + NATIVE[kind][1] * taps) + planes


def _directly(problem: Problem, gpu: Gpu) -> float:
    """Return one SM's seconds by an implicit GEMM."""
    rates, window = gpu.rates, problem.window
    arithmetic, least = problem.flops / (DIRECT[problem.kind] * rates.fp32), 0.0
    if problem.kind is Pass.WGRAD:
        filters, channels = problem.weight.shape[0] // window.groups, problem.weight.shape[1]
        if len(window.stride) == 3:
            arithmetic, least = VOLUMES * arithmetic, VOXEL * problem.k * gpu.sms
        elif min(filters, channels) <= FEW_CHANNELS:
            padded = round_up(filters, FEW_TILE) * round_up(channels * problem.taps, FEW_TILE)
            least = FEW_TERM * problem.k * padded / rates.fp32
    elif problem.kind is Pass.DGRAD and max(window.stride) > 1:
        arithmetic *= SPREADING
    elif problem.kind is Pass.DGRAD:
        # Every tap is taken at every pixel of the input, also where it meets no output.
        arithmetic *= max(UNMET_TAPS * prod(problem.input.shape[2:]) / prod(problem.output.shape[2:]), 1)
    elif problem.kind is Pass.FPROP and window.groups == 1:
        arithmetic *= min(max(COLUMNS / problem.images[2].channels, 1), MOST_IDLE)
    return max(arithmetic + problem.bytes / rates.memory, least)


def _by_transforms(problem: Problem, rates: Rates) -> float:
    """Return one SM's seconds by Winograd's method or an FFT, or Inf where cuDNN does not use them."""
    winograd = fft = inf
    rank, window, weights = len(problem.window.stride), problem.window, 4 * prod(problem.weight.shape)
    axes, images = problem.axes[-rank:], problem.bytes - weights
    if max(*window.stride, *window.dilation) > 1:
        return inf
    if problem.weight.shape[2:] in ((3, 3), (5, 5)):
        spread = prod(ceil(x.output / WINOGRAD_TILE) * (WINOGRAD_TILE + x.taps - 1) / x.output for x in axes)
        moved = images * (1 + 2 * spread) + WINOGRAD_WEIGHTS * weights
        winograd = problem.flops * spread / problem.taps / rates.fp32 + moved / rates.memory
    side = FFT_SIDES[rank]
    if rank == 2 and max(x.input + 2 * x.padding for x in axes) <= side // 2:
        # It has tiles of half the side too.
        side //= 2
    if window.groups == 1 and problem.taps >= FFT_TAPS and 3 < max(x.taps for x in axes) < side:
        spread = prod(side / (side + 1 - x.taps) for x in axes)
        # Half of the frequencies, each with a complex product.
        moved = images * (1 + 2 * spread) + 2 * weights * side**rank / problem.taps
        fft = FFT_SLOWNESS * (2 * problem.flops * spread / problem.taps / rates.fp32 + moved / rates.memory)
    if problem.kind is not Pass.WGRAD:
        return TRANSFORMED_IMAGES * min(winograd, fft)
    large = rank == 2 and problem.taps >= FFT_TAPS and max(x.input for x in axes) > side
    return (TRANSFORMED_LARGE if large else 1) * min(winograd, fft)
