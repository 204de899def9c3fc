"""The one table of GPU targets. The tests hold it against the compilers.

A `Target` is an architecture. It has `Instruction`s, each of a `Family` and with the least `tiles` for which
Triton uses it. One that `widens` a type serves that narrower type too. `Smallest` is the least tile that
`tl.dot` accepts for a width in bits. A `Fault` names types and tiles on which `tl.dot` crashes or errs, and
the shape to pad them to. `since` and `before` are versions of Triton.

A `unit` is the model of how the tensor cores add, and a `vendor_only_unit` that of ones which Triton does
not use. `Speedups` are their rates over FMA's, for TF32 and for 16 bits. A family's `chains_since` and
`lean_since` are the versions from which two dots through one accumulator are right, and share their tensor
memory. OCP and FNUZ are the two families of 8-bit floats.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from dotwise.hardware.facts import (
    BITS_OF_TYPE,
    BlockLoad,
    Dot,
    Family,
    Fault,
    Instruction,
    Shape,
    Smallest,
    Speedups,
    Target,
)
from dotwise.hardware.rates import find_rates
from dotwise.numerics import units

OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)
"""The versions that the table describes."""

COPIES_OPERANDS = (3, 9)
"""From this Triton on, ptxas copies an operand that stays in registers, which then takes twice as many."""

TENSOR_COLUMNS = 512
"""The columns of tensor memory, on the cards that have any."""

_ANY_TILE = (Shape(1, 1, 1),)
_OCP = ("fp8e4nv", "fp8e5")
_FNUZ = ("fp8e4b8", "fp8e5b16")
_EVERY_MODE = ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6")
_NO_TF32 = ("ieee", "bf16x3", "bf16x6")


def _depth(type: str) -> int:
    """Return K for NVIDIA's and Intel's instructions, which take 32 bytes of a row."""
    return 256 // BITS_OF_TYPE[type]


def _widening(instructions: tuple[Instruction, ...], *types: str) -> tuple[Instruction, ...]:
    """Return these instructions, with the float16 ones serving those 8-bit floats too."""
    return tuple(replace(each, widens=types) if each.type == "fp16" else each for each in instructions)


def _smaller_since_3_8(
    instructions: Iterable[Instruction], old: Callable[[Shape], Shape]
) -> tuple[Instruction, ...]:
    """Return each instruction twice: as Triton before 3.8 uses it, from `old(shape)` up, and as it is
    given."""
    return tuple(
        version
        for each in instructions
        for version in (replace(each, tiles=(old(each.shape),), before=(3, 8)), replace(each, since=(3, 8)))
    )


# NVIDIA.

_MMA = Family("MMA", ("registers", "registers"))
_WGMMA = Family("WGMMA", ("shared memory or registers", "shared memory"), warps=4)
# Before 3.9 the pipeliner starts the next turn's first product before this turn's second has finished.
_TCGEN05 = Family(
    "TCGEN05", ("shared or tensor memory", "shared memory"), warps=4, chains_since=(3, 9), lean_since=(3, 8)
)
_PTX = {"tf32": "tf32", "fp16": "f16", "bf16": "bf16", "int8": "s8", "fp8e4nv": "e4m3", "fp8e5": "e5m2"}


def _mma(type: str) -> Instruction:
    """Return the synchronous instruction that NVIDIA's cards have had since Ampere, for one type."""
    k, ptx = _depth(type), _PTX[type]
    types = "satfinite.s32.s8.s8.s32" if type == "int8" else f"f32.{ptx}.{ptx}.f32"
    return Instruction(_MMA, f"mma.sync.aligned.m16n8k{k}.row.col.{types}", type, Shape(16, 8, k), _ANY_TILE)


def _mma_fp64(m: int, k: int) -> Instruction:
    name = f"mma.sync.aligned.m{m}n8k{k}.row.col.f64.f64.f64.f64"
    return Instruction(_MMA, name, "fp64", Shape(m, 8, k), _ANY_TILE)


def _wgmma(type: str) -> Instruction:
    """Return Hopper's warpgroup instruction for one type."""
    shape, ptx = Shape(64, 8, _depth(type)), _PTX[type]
    name = f"wgmma.mma_async.sync.aligned.m64nNk{shape.k}.{'s32' if type == 'int8' else 'f32'}.{ptx}.{ptx}"
    return Instruction(_WGMMA, name, type, shape, (shape,), warps=(4, 8, 16, 32))


def _tcgen05(type: str) -> Instruction:
    """Return Blackwell's tensor-memory instruction for one type."""
    kind = {"tf32": "tf32", "fp16": "f16", "bf16": "f16", "int8": "i8"}.get(type, "f8f6f4")
    shape, name = Shape(64, 8, _depth(type)), f"tcgen05.mma.cta_group::1.kind::{kind}"
    return Instruction(_TCGEN05, name, type, shape, (shape,), warps=(4, 8))


def _sixteen_wide(shape: Shape) -> Shape:
    return shape._replace(n=16)


_MMAS = _widening(tuple(map(_mma, ("tf32", "fp16", "bf16", "int8"))), *_OCP)
_ADA = (*map(_mma, _OCP), *_MMAS)
_HOPPER = (
    *_smaller_since_3_8(map(_wgmma, _PTX), _sixteen_wide),
    *_MMAS,
    replace(_mma_fp64(16, 16), before=(3, 8)),
    replace(_mma_fp64(8, 4), since=(3, 8)),
)
_BLACKWELL = (
    *_smaller_since_3_8(map(_tcgen05, ("tf32", "fp16", "bf16", *_OCP)), _sixteen_wide),
    replace(_tcgen05("int8"), since=(3, 8)),
    *_MMAS,
    replace(_mma_fp64(8, 4), since=(3, 8)),
)

# Seen on an H100 with Triton 3.6: a batch of products with one column comes out wrong, with no error.
_COLUMN_FAULT = Fault((*_PTX, "fp64"), lambda dot: dot.n == 1 and (dot.batch or 1) > 1, Shape(1, 2, 1))
# Triton's issue 10629 blames the instruction for eight columns of TF32 for illegal addresses on an H100.
_NARROW_FAULT = Fault(("tf32",), lambda dot: dot.m >= 64 and dot.n == 8, Shape(1, 16, 1), (3, 8))
# This one crashes the compiler.
_BYTES_FAULT = Fault(("int8", *_OCP), lambda dot: dot.m >= 64 and dot.n == 8, Shape(1, 16, 1), (3, 8))

_NVIDIA = Target(
    "sm",
    checked="compiled",
    smallest=(
        Smallest(8, Shape(1, 1, 32)),
        *(Smallest(bits, Shape(1, 1, 16)) for bits in (16, 32, 64)),
        Smallest(32, Shape(1, 1, 8), since=(3, 8)),
        Smallest(64, Shape(1, 1, 4), since=(3, 8)),
    ),
    precisions=_EVERY_MODE,
    float8=("fp8e5",),
    int8=False,
)
_SM_80 = replace(
    _NVIDIA, faults=(_COLUMN_FAULT,), int8=True, has_tf32=True, unit=units.AMPERE, shared_memory=99 * 1024
)
_CONSUMER = replace(_SM_80, speedups=Speedups(tf32=1, bf16=2))
_SM_90 = replace(_SM_80, float8=_OCP, unit=units.HOPPER, shared_memory=227 * 1024, descriptors=True)

_NVIDIA_TARGETS = (
    replace(_NVIDIA, name="sm_70", cards="V100", vendor_only_unit=units.VOLTA),
    replace(_NVIDIA, name="sm_75", cards="T4, RTX 20"),
    replace(
        _SM_80,
        name="sm_80",
        cards="A100",
        instructions=(*_MMAS, _mma_fp64(8, 4)),
        shared_memory=163 * 1024,
        rates=find_rates("sm_80"),
    ),
    replace(_CONSUMER, name="sm_86", cards="RTX 30, A10", instructions=_MMAS),
    replace(_CONSUMER, name="sm_89", cards="RTX 40, L40", instructions=_ADA, float8=_OCP),
    replace(
        _SM_90,
        name="sm_90",
        cards="H100, H200",
        checked="run",
        run_on=((3, 6), (3, 9)),
        instructions=_HOPPER,
        faults=(_COLUMN_FAULT, _NARROW_FAULT),
        has_wgmma=True,
        rates=find_rates("sm_90"),
    ),
    replace(
        _SM_90,
        name="sm_100",
        cards="B200",
        instructions=_BLACKWELL,
        faults=(_COLUMN_FAULT, _BYTES_FAULT),
        speedups=Speedups(tf32=16, bf16=32),
        rates=find_rates("sm_100"),
    ),
    replace(_CONSUMER, name="sm_120", cards="RTX 50", instructions=_ADA, float8=_OCP, unit=units.CAUTIOUS),
)


# AMD.

_MFMA = Family("MFMA", ("registers", "registers"))
_WMMA = Family("WMMA", ("registers", "registers"))
_SUMS = {"int8": "i32", "fp64": "f64"}


def _mfma(type: str, suffix: str, *sizes: tuple[int, int]) -> tuple[Instruction, ...]:
    """Return AMD's instruction for each (M and N, K).

    The 4x4 ones do sixteen blocks of a tile with a side of 64.
    """
    found = []
    for side, k in sizes:
        shape, tiles, blocks = Shape(side, side, k), [Shape(side, side, k)], ""
        if side == 4:
            tiles, blocks = [Shape(4, 64, 16 * k), Shape(64, 4, 16 * k)], "_16b" * suffix.startswith("_")
        name = f"v_mfma_{_SUMS.get(type, 'f32')}_{shape}{blocks}{suffix}"
        found.append(Instruction(_MFMA, name, type, shape, tuple(tiles), narrow=side == 4))
    return tuple(found)


def _one_step(side: int, k: int) -> Callable[[Dot], bool]:
    """Return a test for the tiles that get the MFMA of that side, and are exactly as deep as one."""
    return lambda dot: (min(dot.m, dot.n, 32), dot.k) == (side, k)


def _wmma(**suffixes: str) -> tuple[Instruction, ...]:
    """Return the instructions of AMD's RDNA cards, given each type's suffix in the assembly."""
    shape, least = Shape(16, 16, 16), Shape(1, 1, 2)
    names = {type: f"v_wmma_{_SUMS.get(type, 'f32')}_{shape}_{suffix}" for type, suffix in suffixes.items()}
    found = (Instruction(_WMMA, name, type, shape, (least,)) for type, name in names.items())
    return _smaller_since_3_8(found, lambda whole: whole)


_SIZES_32, _SIZES_16 = ((32, 2), (16, 4), (4, 1)), ((32, 8), (16, 16), (4, 4))
_SIZES_8 = ((32, 16), (16, 32))
_CDNA1_AND_2 = (
    *_mfma("fp32", "f32", *_SIZES_32),
    *_widening(_mfma("fp16", "f16", *_SIZES_16), *_OCP),
    *_mfma("int8", "i8", *_SIZES_16),
)
_CDNA3_AND_4 = (
    *_mfma("fp32", "_f32", *_SIZES_32),
    *_mfma("fp16", "_f16", *_SIZES_16),
    *_mfma("bf16", "_bf16", *_SIZES_16),
    *_mfma("int8", "_i8", *_SIZES_8, (4, 4)),
    *_mfma("fp64", "_f64", (16, 4)),
)
_CDNA1 = (
    *_CDNA1_AND_2,
    *_mfma("bf16", "bf16", (32, 4), (16, 8)),
    replace(*_mfma("bf16", "bf16", (4, 2)), tiles=(Shape(4, 64, 2), Shape(64, 4, 2))),
)
_CDNA2 = (
    *_CDNA1_AND_2,
    *_mfma("bf16", "bf16_1k", *_SIZES_16),
    *_mfma("bf16", "bf16", (16, 8)),
    *_mfma("fp64", "f64", (16, 4)),
)
_CDNA3 = (
    *_widening(_CDNA3_AND_4, *_OCP),
    *_mfma("tf32", "_xf32", (32, 4), (16, 8)),
    *_mfma("fp8e4b8", "_fp8_fp8", *_SIZES_8),
    *_mfma("fp8e5b16", "_bf8_bf8", *_SIZES_8),
)
_CDNA4 = _widening(
    (
        *_mfma("fp16", "_f16", *_SIZES_8),
        *_mfma("bf16", "_bf16", *_SIZES_8),
        *_mfma("int8", "_i8", (32, 32), (16, 64)),
        *_CDNA3_AND_4,
        *(each for type in _OCP for each in _mfma(type, "_f8f6f4", (32, 64), (16, 128))),
        *_mfma("fp8e4nv", "_fp8_fp8", *_SIZES_8),
        *_mfma("fp8e5", "_bf8_bf8", *_SIZES_8),
    ),
    *_FNUZ,
)
_RDNA3 = _wmma(fp16="f16", bf16="bf16", int8="iu8")
_RDNA4 = (*_widening(_RDNA3, *_FNUZ), *_wmma(fp8e4nv="fp8_fp8", fp8e5="bf8_bf8"))

# These products of int8 join the accumulator in float32. The other faults on AMD crash the compiler.
_INT8_FAULT = Fault(("int8",), lambda dot: dot.k < 4, Shape(1, 1, 4), before=(3, 9))
_AMD = Target("gfx", "", "compiled", faults=(_INT8_FAULT,), precisions=_NO_TF32, float8=(*_OCP, *_FNUZ))
_CDNA, _RDNA = replace(_AMD, lanes=64, registers=512), replace(_AMD, speedups=Speedups(bf16=4), registers=256)
_AMD_TARGETS = (
    replace(_CDNA, name="gfx908", cards="MI100", instructions=_CDNA1, speedups=Speedups(bf16=4)),
    replace(
        _CDNA,
        name="gfx90a",
        cards="MI200",
        instructions=_CDNA2,
        faults=(_INT8_FAULT, Fault(("bf16",), _one_step(32, 4), Shape(1, 1, 8))),
        speedups=Speedups(bf16=8),
        unit=units.CDNA2,
    ),
    replace(
        _CDNA,
        name="gfx942",
        cards="MI300",
        instructions=_CDNA3,
        faults=(
            _INT8_FAULT,
            Fault(("tf32",), _one_step(16, 8), Shape(1, 1, 16), before=(3, 9)),
            Fault(("tf32",), _one_step(32, 4), Shape(1, 1, 8), before=(3, 9)),
        ),
        precisions=(*_NO_TF32, "tf32"),
        has_tf32=True,
        unit=units.CDNA3,
    ),
    replace(
        _CDNA,
        name="gfx950",
        cards="MI350",
        instructions=_CDNA4,
        has_tf32=True,
        speedups=Speedups(bf16=32),
        unit=units.CDNA4,
        shared_memory=160 * 1024,
    ),
    replace(_RDNA, name="gfx1100", cards="RX 7900", instructions=_widening(_RDNA3, *_OCP, *_FNUZ)),
    replace(_RDNA, name="gfx1151", cards="Ryzen AI Max", instructions=_widening(_RDNA3, *_OCP, *_FNUZ)),
    replace(_RDNA, name="gfx1201", cards="RX 9070", instructions=_RDNA4),
)


# Intel, from the source of intel-xpu-backend-for-triton.

_DPAS = Family("DPAS", ("registers", "registers"), all_or_none=True)
_VISA = {"tf32": "tf32", "fp16": "hf", "bf16": "bf", "int8": "s8"}


def _dpas(type: str, n: int, tiles: tuple[Shape, ...]) -> Instruction:
    return Instruction(_DPAS, f"dpas.{_VISA[type]}.{_VISA[type]}.8.8", type, Shape(8, n, _depth(type)), tiles)


def _intel(name: str, cards: str, n: int) -> Target:
    smallest = tuple(Smallest(bits, Shape(1, n, 256 // bits)) for bits in (8, 16, 32, 64))
    entry = Target(name, cards, "source", smallest=smallest, precisions=_EVERY_MODE, splits=False)
    return replace(entry, float8=_OCP, tf32_rounding="even", has_tf32=True, lanes=16)


def _block_loads(bits: int) -> tuple[BlockLoad, ...]:
    """Return Intel's block loads for A, for B and for a transposed B, for a type of the given bits."""
    k = 256 // bits
    return (
        BlockLoad("A", transposed=False, bits=bits, element_bits=bits, rows=8, columns=k),
        BlockLoad("B", transposed=False, bits=bits, element_bits=bits, rows=k, columns=16, vnni=bits < 32),
        BlockLoad("B", transposed=True, bits=bits, element_bits=32, rows=16, columns=8),
    )


_INTEL_TARGETS = (
    replace(
        _intel("pvc", "Data Center GPU Max, Arc B", 16),
        instructions=_widening(tuple(_dpas(type, 16, _ANY_TILE) for type in _VISA), *_OCP),
        block_loads=(*_block_loads(32), *_block_loads(16), *_block_loads(8)),
    ),
    # Triton leaves this DPAS off by default.
    replace(_intel("dg2", "Arc A", 8), instructions=tuple(_dpas(t, 8, ()) for t in ("fp16", "bf16", "int8"))),
)


TARGETS = {target.name: target for target in (*_NVIDIA_TARGETS, *_AMD_TARGETS, *_INTEL_TARGETS)}

# What an architecture that is not listed is taken to be like.
_RELATIVES = {
    r"sm_1[01]\d": replace(TARGETS["sm_100"], unit=units.CAUTIOUS, rates=None),
    r"sm_(8\d|9\d|\d{3,})": TARGETS["sm_120"],
    r"sm_\d\d": _NVIDIA,
    r"gfx94[\da-f]": replace(TARGETS["gfx942"], precisions=_NO_TF32, unit=None),
    r"gfx95[\da-f]": replace(TARGETS["gfx950"], unit=None),
    r"gfx11[05]\d": TARGETS["gfx1100"],
    r"gfx120\d": TARGETS["gfx1201"],
    r"gfx[\da-f]+": _AMD,
}


def is_target_name(name: str) -> bool:
    """Whether this names an architecture, listed or not."""
    return name in TARGETS or any(re.fullmatch(pattern, name) for pattern in _RELATIVES)


def find_target(name: str, card: str = "") -> Target:
    """Return the entry for an architecture such as "sm_90". One that is not listed gets safe answers."""
    if name in TARGETS:
        usual, rates = TARGETS[name], find_rates(name, card)
        return usual if rates is usual.rates else replace(usual, rates=rates)
    like = next((like for pattern, like in _RELATIVES.items() if re.fullmatch(pattern, name)), Target(name))
    return replace(like, name=name, cards="", checked="unknown", run_on=())


def check_predictable(name: object) -> str:
    """Return a target's name if the table has its rates, and otherwise raise."""
    known = [each.name for each in TARGETS.values() if each.rates]
    if isinstance(name, str) and name in known:
        return name
    is_target = isinstance(name, str) and is_target_name(name)
    problem = f"dotwise gains nothing on {name}" if is_target else f"unknown target {name!r}"
    error = ValueError if isinstance(name, str) else TypeError
    raise error(f"{problem}; the gain can be predicted for {', '.join(known)}")
