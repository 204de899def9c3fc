"""The kernel that runs a case, with `tl_dot` or with a bare `tl.dot`."""

import triton
import triton.language as tl

from dotwise.language import tl_dot


def constants(case, bare=False):
    sizes = {"BATCH": case.batch or 0, "M": case.m, "N": case.n, "K": case.k}
    orders = {"A_COLUMNS": case.layout[0] == "c", "B_COLUMNS": case.layout[1] == "c"}
    options = {"PRECISION": case.precision, "OUT": tl.dtype(case.out), "EPILOGUE": case.epilogue}
    return sizes | orders | options | {"ACC": case.acc is not None, "BARE": bare}


@triton.jit
def places(BATCH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BY_COLUMN: tl.constexpr = False):
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets = columns * ROWS + rows if BY_COLUMN else rows * COLUMNS + columns
    if BATCH > 0:
        offsets = tl.arange(0, BATCH)[:, None, None] * (ROWS * COLUMNS) + offsets[None, :, :]
    return offsets


@triton.jit
def case_kernel(
    a,
    b,
    acc,
    extra,
    out,
    BATCH: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A_COLUMNS: tl.constexpr,
    B_COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    OUT: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ACC: tl.constexpr,
    BARE: tl.constexpr,
):
    x, y = tl.load(a + places(BATCH, M, K, A_COLUMNS)), tl.load(b + places(BATCH, K, N, B_COLUMNS))
    start = tl.load(acc + places(BATCH, M, N)) if ACC else None
    z = tl.dot(x, y, start, PRECISION, out_dtype=OUT) if BARE else tl_dot(x, y, PRECISION, start, OUT)

    # The interpreter has no arithmetic on bfloat16.
    if EPILOGUE != "none" and EPILOGUE != "transpose" and z.dtype.primitive_bitwidth == 16:
        wide = z.to(tl.float32)
    else:
        wide = z
    if EPILOGUE == "add-matrix":
        wide += tl.load(extra + places(BATCH, M, N))
    elif EPILOGUE == "add-row":
        wide += tl.load(extra + places(BATCH, 1, N))
    elif EPILOGUE == "add-column":
        wide += tl.load(extra + places(BATCH, M, 1))
    elif EPILOGUE == "softmax":
        wide = tl.exp(wide - tl.max(wide, -1, keep_dims=True))
        wide /= tl.sum(wide, -1, keep_dims=True)
    elif EPILOGUE == "chain":
        wide = tl_dot(z, tl.load(extra + places(BATCH, N, N)), PRECISION)

    tl.static_assert(wide.dtype == out.dtype.element_ty)
    if EPILOGUE == "transpose":
        tl.store(out + places(BATCH, N, M), tl.permute(wide, 0, 2, 1) if BATCH > 0 else tl.trans(wide))
    else:
        tl.store(out + places(BATCH, M, N), wide)


def pointer_types(case):
    stored = case.result if case.epilogue in ("none", "transpose") else case.sums
    extra = case.result if case.epilogue == "chain" else case.sums
    return {"a": case.a, "b": case.b, "acc": case.acc or case.sums, "extra": extra, "out": stored}
