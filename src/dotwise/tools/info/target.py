"""A target's entry in the hardware table, as it holds for one version of Triton."""

from dataclasses import dataclass

from dotwise.hardware import BlockLoad, Instruction, Target, Version
from dotwise.hardware.dot_plan import step_up
from dotwise.numerics.schemes import DOT_SCHEMES

DTYPES = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int8": "int8",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "float8_e4m3fnuz": "fp8e4b8",
    "float8_e5m2fnuz": "fp8e5b16",
}
"""Triton's name for each of PyTorch's dtypes."""

EVIDENCE = {
    "run": "run on the hardware",
    "compiled": "compiled, not run",
    "source": "read from the compiler's source; not compiled by Triton, and not run",
    "unknown": "not in the hardware table, so these are cautious guesses",
}
"""The words for each way in which a target's entry may have been checked."""


@dataclass(frozen=True)
class InstructionReport:
    """One matrix instruction of a target."""

    name: str
    family: str
    type: str
    shape: str
    used: bool
    """Whether Triton gives dots to it."""

    def __str__(self) -> str:
        return f"{self.name} ({self.family} {self.shape}{'' if self.used else ', not used by Triton'})"


@dataclass(frozen=True)
class TargetReport:
    """The answer of `dotwise info TARGET`. Its fields are the keys of the JSON."""

    target: str
    cards: str
    triton: str
    checked: str
    tf32_supported: bool
    triton_precisions: list[str]
    precisions: dict[str, str]
    """The precision that each of `tl_dot`'s precisions runs as."""
    smallest_tiles: dict[str, str]
    instructions: list[InstructionReport]
    block_loads: list[BlockLoad]

    def sections(self) -> dict[str, dict[str, str]]:
        """Return the answer as text: each heading with its rows by name."""
        steps = [name if name == runs else f"{name} as {runs}" for name, runs in self.precisions.items()]
        tiles: dict[str, list[str]] = {}
        for dtype, tile in self.smallest_tiles.items():
            tiles.setdefault(tile, []).append(dtype)
        facts = {
            "evidence": EVIDENCE[self.checked],
            "has TF32": "yes" if self.tf32_supported else "no",
            "tl.dot accepts": ", ".join(self.triton_precisions),
            "tl_dot runs": ", ".join(steps),
            "smallest tl.dot": "\n".join(f"{tile} for {', '.join(names)}" for tile, names in tiles.items()),
        }
        types = dict.fromkeys(each.type for each in self.instructions)
        listed = {t: "\n".join(str(each) for each in self.instructions if each.type == t) for t in types}
        loads = {
            f"{load.bits}-bit {load.operand}{' transposed' * load.transposed}": describe_load(load)
            for load in self.block_loads
        }
        cards = f" ({self.cards})" if self.cards else ""
        return {
            f"{self.target}{cards}, with Triton {self.triton}": facts,
            "matrix instructions": listed or {"none": "every dot runs on the vector units"},
            **({"operand loads": loads} if loads else {}),
        }


def describe_target(target: Target, triton: Version) -> TargetReport:
    """Report a target's precisions, smallest tiles and instructions under that version of Triton."""
    types = {name: type for name, type in DTYPES.items() if accepts(target, type)}
    return TargetReport(
        target.name,
        target.cards,
        "{}.{}".format(*triton),
        target.checked,
        target.has_tf32,
        list(target.precisions),
        {name: step_up(target, scheme).name for name, scheme in DOT_SCHEMES.items()},
        {name: str(target.smallest_tile(type, triton)) for name, type in types.items()},
        [describe_instruction(each) for each in target.instructions if each.since <= triton < each.before],
        list(target.block_loads),
    )


def accepts(target: Target, type: str) -> bool:
    """Return whether a dot on that target takes operands of that type, by Triton's name."""
    return not type.startswith("fp8") or type in target.float8


def describe_instruction(each: Instruction) -> InstructionReport:
    return InstructionReport(each.name, each.family.name, each.type, str(each.shape), bool(each.tiles))


def describe_load(load: BlockLoad) -> str:
    """Describe one of Intel's block loads.

    VNNI is the interleaving of rows that its matrix unit needs for B.
    """
    how = "transposing, no VNNI" if load.transposed else "with VNNI" if load.vnni else "no VNNI"
    return f"2D block load of {load.rows}x{load.columns} {load.element_bits}-bit integers, {how}"
