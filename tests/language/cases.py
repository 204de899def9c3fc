"""The matrix of `tl_dot` calls, and seeded samples of it. Types are named as in Triton."""

import random
from dataclasses import dataclass, replace

from dotwise.hardware.facts import BITS_OF_TYPE, FLOAT8
from dotwise.numerics.schemes import DOT_SCHEMES

SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
EPILOGUES = ("none", "transpose", "add-matrix", "add-row", "add-column", "softmax", "chain")
OPERANDS = (
    *[("fp32", "fp32")] * 12,
    *((type, type) for type in ("fp16", "bf16", "int8", "fp64", "fp8e5", "fp8e4nv")),
    *[("fp32", "bf16"), ("fp16", "fp32"), ("fp16", "bf16"), ("fp32", "fp64")],
    *[("fp8e5", "fp16"), ("bf16", "fp8e5"), ("fp8e5", "fp8e4nv")],
)


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    precision: str = "ieee"
    a: str = "fp32"
    b: str = "fp32"
    out: str = "fp32"
    """The `out_dtype` that is passed."""
    acc: str | None = None
    batch: int | None = None
    warps: int = 4
    layout: str = "rr"
    """Whether A and B are row-major or column-major."""
    epilogue: str = "none"

    def __str__(self):
        shape = "x".join(str(size) for size in (self.batch, self.m, self.n, self.k) if size)
        types = f"{self.a}*{self.b}" + (f"+{self.acc}" if self.acc else "") + f"={self.out}"
        return f"{shape}-{self.precision}-{types}-{self.layout}-w{self.warps}-{self.epilogue}"

    @property
    def sums(self):
        return "int32" if self.a == "int8" else "fp64" if "fp64" in (self.a, self.b) else "fp32"

    @property
    def result(self):
        return self.sums if self.out == "fp32" else self.out

    @property
    def float8(self):
        return self.a in FLOAT8 and self.b in FLOAT8

    @property
    def work(self):
        """Products for each thread, which is what the time to compile a dot without tensor cores follows."""
        depth = max(self.k, 16) + max(self.n, 16) * (self.epilogue == "chain")
        return (self.batch or 1) * self.m * self.n * depth / (32 * self.warps)

    @property
    def shared_memory(self):
        """At most, with every piece of both operands in it."""
        size = max(BITS_OF_TYPE[self.a], BITS_OF_TYPE[self.b], 32) // 8 * (2 if "x" in self.precision else 1)
        depth = max(self.k, 32) + max(self.n, 32) * (self.epilogue == "chain")
        return (self.batch or 1) * (self.m + self.n) * depth * size


def sample(count, seed, most_work):
    """Distinct cases that fit in the shared memory of an H100."""
    generator, cases = random.Random(seed), {}
    while len(cases) < count:
        case = _draw(generator.choice)
        if case.work <= most_work and case.shared_memory <= 200 * 1024:
            cases[case] = None
    return list(cases)


def _draw(choice):
    case = Case(
        *(choice(SIZES) for _ in "mnk"),
        choice(list(DOT_SCHEMES)),
        *choice(OPERANDS),
        batch=choice((None, None, None, None, 1, 2, 8)),
        warps=choice((1, 2, 4, 4, 8)),
        layout=choice(("rr", "rc", "cr", "cc")),
    )
    out = choice(("fp32", "fp32", "fp16", "bf16") if case.sums == "fp32" else ("fp32", case.sums))
    case = replace(case, out=out)
    epilogues = EPILOGUES if case.sums == "fp32" else EPILOGUES[:5]
    return replace(case, acc=choice((None, None, case.sums, case.result)), epilogue=choice(epilogues))
