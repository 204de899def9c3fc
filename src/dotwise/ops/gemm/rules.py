"""What the routing policy needs to know of a product.

The policy takes a plan of our kernels if its estimated time beats the baseline's, which is PyTorch's. An
operand is narrow if it has 16 bits, and interleaved if only its batch is contiguous. Such a one is gathered:
copied into rows that run along K.

A pass `is_small` if a level leaves it to PyTorch without an estimate. With `named`, the caller has asked for
a scheme. `mode_time` is PyTorch's likely time with its TF32 flags all on or all off. A sector is the eight
float32 values that memory delivers at the least. Sums of under `SHORT_K` terms take shallow blocks, which
lose less to truncation.

An `Operand` takes its rows, its strides along the rows, K and the batch, and whether it is aligned.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import Scheme
from dotwise.ops import policy
from dotwise.ops.gemm import cost
from dotwise.ops.gemm.plan import SHORT_K, Plan, fast_plans, fixed_plan
from dotwise.ops.gemm.problem import MAX_DIMENSION, Problem
from dotwise.ops.names import CUBLAS
from dotwise.ops.policy import Estimate, round_size
from dotwise.split.operand import SECTOR_FLOATS, Operand

MIN_K = 128
"""No level routes a shorter sum. The bound allows 64, but PyTorch's kernel is as accurate there in
practice."""

MIN_FLOPS = 2**29
"""With fewer FLOPs, PyTorch is done before our kernels would be launched, or is bound by memory."""

MIN_NARROW = 2**23
"""From this many 16-bit values up, sparing PyTorch's float32 copies may pay, however few the FLOPs."""

LONG_K = 2**13
"""From this K up, cuBLAS is so slow on a batch that our split-K may pay, however few the FLOPs."""

# In a rounded operand, this stands for any stride that steps over a whole row or column.
_LONG_STRIDE = 2**62


@dataclass(frozen=True)
class Rules(policy.Rules):
    """A product with rounded sizes, so that similar calls share a route, and the estimates that the policy
    compares."""

    problem: Problem
    tf32: bool = False
    """Whether PyTorch's kernel would use TF32."""
    complex: bool = False
    """Whether the problem is the real form of a complex product."""
    mirrored: bool = False
    """Whether B is A's own transpose."""

    def why_level_declines(self, gpu: Gpu) -> str | None:
        if self.problem.longest > MAX_DIMENSION:
            return "a dimension is too long for the kernels"
        if self.problem.k < MIN_K:
            return f"K = {self.problem.k} is under {MIN_K}, where splitting would cost accuracy"
        return None

    def plans(self, scheme: Scheme, gpu: Gpu, named: bool) -> Iterable[Plan]:
        problem, sides = self.problem, self.problem.interleaved
        # A descriptor's coordinates have 32 bits.
        if scheme.pieces * (problem.rows(problem.a) + problem.rows(problem.b)) >= 2**31:
            gpu = replace(gpu, target=replace(gpu.target, descriptors=False).without_gluon())
        if named:
            plan = fixed_plan(scheme, gpu.target)
            return [replace(plan, gathered=sides), plan] if sides and scheme.pieces else [plan]
        plans = fast_plans(problem.gathered(sides), scheme, gpu, self.mirrored)
        return (replace(each, gathered=sides) for each in plans) if sides else plans

    def time(self, plan: Plan, gpu: Gpu) -> Estimate:
        # PyTorch copies an interleaved operand too, and more slowly, so neither copy is counted.
        card = cost.card_time(self.problem.gathered(plan.gathered), plan, gpu.rates, gpu.sms)
        detour = cost.complex_time(self.problem, gpu) if self.complex else 0
        return Estimate(card + detour, cost.host_time(plan) + detour)

    def baseline_time(self, gpu: Gpu) -> float:
        seconds = cost.torch_time(self.problem, gpu.rates, gpu.sms, self.tf32)
        return seconds if self.complex else max(seconds, cost.torch_batch_time(self.problem, self.tf32))

    def mode_time(self, gpu: Gpu, tf32: bool) -> float:
        return replace(self, tf32=tf32).plain_time(gpu)

    def tf32_library(self, declined: bool) -> str | None:
        return CUBLAS if self.tf32 else None


def rules_for(problem: Problem, tf32: bool = False, complex: bool = False) -> Rules:
    """Return the rules for a product, with its sizes rounded."""
    small = is_small(problem.flops, problem.narrow_elements) and (
        complex or not is_long_batch(problem.matrices, problem.a.rows, problem.b.rows, problem.k)
    )
    return Rules(small, round_problem(problem), tf32, complex)


def is_long_batch(matrices: int, m: int, n: int, k: int) -> bool:
    """Return whether a batch has so long a K that it is worth an estimate, though its FLOPs are few."""
    return k >= LONG_K and cost.is_matrix_batch(matrices, m, n)


def is_small(flops: float, narrow_elements: int) -> bool:
    """Return whether a level leaves a product with these FLOPs and 16-bit values to PyTorch at once."""
    return flops < MIN_FLOPS and narrow_elements < MIN_NARROW


def round_problem(problem: Problem) -> Problem:
    """Round a problem's sizes up, and keep of its strides only what a plan depends on."""
    batch, k, a, b, grouped = problem
    return Problem(
        tuple(map(round_size, batch)), round_size(k, SHORT_K), _rounded(a, k), _rounded(b, k), grouped
    )


def _rounded(x: Operand, k: int) -> Operand:
    """Return an operand that can be read in the same ways, with strides that tell no more than that."""
    rows, down, along, batch, _, element = x
    length = rows if down == 1 != along else k
    down = down if down <= SECTOR_FLOATS else SECTOR_FLOATS if down < length else _LONG_STRIDE
    along = along if along <= SECTOR_FLOATS else SECTOR_FLOATS if along < length else _LONG_STRIDE
    if batch != (0,):
        batch = tuple([each if each < 2 else x.vector for each in batch])
    return Operand(round_size(rows), down, along, batch, x.vectorised(k), element)
