"""Run a case, and hold it to the derived bound."""

import torch

from dotwise.hardware.facts import BITS_OF_TYPE, FLOAT8
from dotwise.numerics.bounds import U, dot_bound
from dotwise.numerics.schemes import BF16, DOT_SCHEMES, FP16, FP16X1, LEVELS
from dotwise.testing import assert_matmul_close
from tests.language.cases import Case
from tests.language.kernel import case_kernel, constants, pointer_types
from tests.support import DEVICE, GPU

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e5": torch.float8_e5m2,
    "fp8e4nv": torch.float8_e4m3fn,
    "int8": torch.int8,
    "int32": torch.int32,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
ROUNDOFF = {"int32": 0.0, "fp64": 2.0**-53, "fp32": U, "fp16": 2.0**-FP16.bits, "bf16": 2.0**-BF16.bits}


def run(case, a, b, acc=None, extra=None, bare=False):
    """On the GPU or in the interpreter, from and to tensors on the CPU."""
    shape = (case.n, case.m) if case.epilogue == "transpose" else (case.m, case.n)
    out = torch.empty(*a.shape[:-2], *shape, dtype=DTYPES[pointer_types(case)["out"]], device=DEVICE)
    a, b = (x.mT if order == "c" else x for x, order in zip((a, b), case.layout, strict=True))
    given = [out if x is None else x.contiguous().to(DEVICE) for x in (a, b, acc, extra)]
    case_kernel[1,](*given, out, **constants(case, bare), num_warps=case.warps)
    return out.cpu()


def dot(a, b, precision, acc=None, out="fp32", bare=False):
    """`tl_dot` of two tensors, each as one tile."""
    types = (NAMES[a.dtype], NAMES[b.dtype], out, None if acc is None else NAMES[acc.dtype])
    case = Case(a.shape[-2], b.shape[-1], a.shape[-1], precision, *types, a.shape[0] if a.ndim == 3 else None)
    return run(case, a, b, acc, bare=bare)


def draw(type, *shape, whole=False):
    """Values that are normal numbers in every format. Whole ones keep the sums of 8-bit floats exact."""
    if type.startswith("int"):
        most = 2**7 if type == "int8" else 2**29
        return torch.randint(-most, most, shape, dtype=DTYPES[type])
    if whole:
        return torch.randint(-4, 5, shape).float().to(DTYPES[type])
    x = torch.randn(shape, dtype=torch.float64)
    return (x + x.sign() / 32).to(DTYPES[type])


def bound_of(a_type, b_type, precision, k):
    """Relative to |A| @ |B| + |acc|. In float64 it covers the reference's own error too."""
    types = {a_type, b_type}
    if types == {"int8"} or types <= set(FLOAT8):
        return 0.0
    if "fp64" in types:
        return 2 * (k + 1) * ROUNDOFF["fp64"]
    if max(BITS_OF_TYPE[type] for type in types) == 32 or types == {"fp16", "bf16"}:
        return dot_bound(
            LEVELS[precision].promised_scheme if precision in LEVELS else DOT_SCHEMES[precision], k
        )
    return dot_bound(FP16X1, k, exact_operands=True)


def check(case):
    batch, types = [case.batch] if case.batch else [], pointer_types(case)
    a = draw(case.a, *batch, case.m, case.k, whole=case.float8)
    b = draw(case.b, *batch, case.k, case.n, whole=case.float8)
    acc = draw(case.acc, *batch, case.m, case.n, whole=case.float8) if case.acc else None
    shapes = {"add-row": (1, case.n), "add-column": (case.m, 1), "chain": (case.n, case.n)}
    extra = draw(types["extra"], *batch, *shapes.get(case.epilogue, (case.m, case.n)))
    actual = run(case, a, b, acc, extra)
    if case.epilogue == "none" and {case.a, case.b} <= {"fp32", "fp16", "bf16"}:
        assert_matmul_close(actual, a, b, precision=case.precision, c=acc)
        # A shallower tile may be a chain of FMA, and Triton may reorder K in a tile that it has widened.
        if GPU and case.k >= 16 and case.a == case.b:
            assert_matmul_close(actual, a, b, precision=case.precision, c=acc, target=GPU)

    actual = actual.double()
    a, b, acc = a.double(), b.double(), 0 if acc is None else acc.double()
    exact = a @ b + acc
    error = bound_of(case.a, case.b, case.precision, case.k) * (a.abs() @ b.abs() + abs(acc))
    # Under float16's least normal number, a result errs and is multiplied as if it were that large.
    floor = 2.0**FP16.min_exponent if case.result == "fp16" else 0.0
    if case.result != case.sums:
        error += ROUNDOFF[case.result] * (exact.abs() + error + floor)
    exact, error = _epilogue(case, exact, error, extra.double(), floor)

    wrong = ~((actual - exact).abs() <= error)
    assert not wrong.any(), f"{actual[wrong][0]} for {exact[wrong][0]}, with a bound of {error[wrong][0]}"


def _epilogue(case, z, error, extra, floor):
    """What becomes of z, and of the bound on its error."""
    if case.epilogue == "transpose":
        return z.mT, error.mT
    if case.epilogue.startswith("add"):
        return z + extra, error + 2 * ROUNDOFF[case.sums] * ((z + extra).abs() + error)
    if case.epilogue == "chain":
        second = bound_of(case.result, case.result, case.precision, case.n)
        return z @ extra, (error + second * (z.abs() + error + floor)) @ extra.abs()
    if case.epilogue == "softmax":
        # An exponent gains three roundings: the subtraction, log2(e) and the product with it. The power
        # and the division each err by 2 ulps, and the power flushes subnormals.
        spread = z.amax(-1, keepdim=True) - z.amin(-1, keepdim=True)
        worst = error.amax(-1, keepdim=True)
        exponent = worst + 3 * U * (spread + 2 * worst) + 4 * U
        return z.softmax(-1), z.softmax(-1) * torch.expm1(2 * exponent + (case.n + 4) * U) + 2.0**-126
    return z, error
