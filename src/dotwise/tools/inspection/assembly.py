"""The instruction that a compiled kernel uses for a dot, read from its last Triton IR and its assembly.

A `Place` is the file and the lines of a dot's call. A `Dot` is its tile's sizes.
"""

import os
import re
from typing import Any

from dotwise.hardware import Dot, Target
from dotwise.language.intercept import Place
from dotwise.tools.inspection.records import FMA

_OPERATION = re.compile(r"\b(?:tt\.dot|tt\.dot_scaled|ttng\.warp_group_dot|ttng\.tc_gen5_mma) .*")
_PLACE = re.compile(r'"([^"]*)":(\d+):\d+')
_LAYOUTS = {"nvidia_mma": "MMA", "amd_mfma": "MFMA", "amd_wmma": "WMMA", "dpas": "DPAS"}
_TYPES = {"f32": "fp32", "f16": "fp16", "f64": "fp64", "i8": "int8", "f8E4M3FN": "fp8e4nv", "f8E5M2": "fp8e5"}


def mnemonics(kernel: Any) -> set[str]:
    """Return a kernel's matrix instructions, with a warpgroup's size written as in the hardware table."""
    assembly = kernel.asm.get("ptx") or kernel.asm.get("amdgcn") or ""
    names = re.findall(r"^\s*(?:@\S+ )?([a-z][\w.:]+)", assembly, re.MULTILINE)
    return {re.sub(r"m64n\d+", "m64nN", name) for name in names}


class _Module:
    """The dots in one stage of a kernel's IR, each with the lines of source that led to it."""

    def __init__(self, text: str) -> None:
        self.aliases = dict(re.findall(r"^(#\w+) = (.*)$", text, re.MULTILINE))
        self.dots = {each: self._places(each.rpartition(" loc")[2]) for each in _OPERATION.findall(text)}
        self.files = {os.path.basename(path) for path, _ in _PLACE.findall(text)}

    def comes_from(self, dot: str, place: Place) -> bool:
        """Return whether a dot stems from that place, by the file's name: a cached kernel may name another
        folder."""
        name, places = os.path.basename(place.path), self.dots[dot]
        return not places or any(
            line in place.lines and (file == name or name not in self.files) for file, line in places
        )

    def _places(self, location: str) -> set[tuple[str, int]]:
        """Return the files and lines that a location in the IR names, itself or through its aliases."""
        own = {(os.path.basename(path), int(line)) for path, line in _PLACE.findall(location)}
        return own.union(
            *(self._places(self.aliases.get(each, "")) for each in re.findall(r"#loc\d*", location))
        )


class Assembly:
    """A compiled kernel's dots before and after Triton's passes, and the instructions that it holds."""

    def __init__(self, kernel: Any, target: Target) -> None:
        self.target, self.mnemonics = target, mnemonics(kernel)
        self.early, self.late = _Module(kernel.asm["ttir"]), _Module(kernel.asm["ttgir"])

    def instruction(self, place: Place, type: str, dot: Dot) -> str | None:
        """Return the instruction for the dot at that place, or None if the compiler has removed it."""
        if not any(self.early.comes_from(each, place) for each in self.early.dots):
            return None
        found = list(self.late.dots)
        # Lines count last: one may hold several dots, and the dots of a split mode take their operand's.
        for fits in (
            lambda each: re.search(rf"[<x]{dot.m}x{dot.k}x.*[<x]{dot.k}x{dot.n}x", each),
            lambda each: _multiplied(each) == type,
            lambda each: self.late.comes_from(each, place),
        ):
            found = list(filter(fits, found)) or found
        return self._name(found[0], type) if found else None

    def _name(self, operation: str, type: str) -> str:
        """Return the instruction of a dot in the IR, or only its family if the assembly has none that
        fits."""
        result = re.search(r"-> tensor<[^,]*, (#\w+)>", operation)
        layout = self.late.aliases.get(result[1], "") if result else ""
        if "tc_gen5" in operation or "warp_group" in operation:
            family = "TCGEN05" if "tc_gen5" in operation else "WGMMA"
        else:
            family = next((name for mark, name in _LAYOUTS.items() if f".{mark}<" in layout), FMA)
        sizes = re.search(r"instrShape = \[(\d+), (\d+), (\d+)\]", layout)
        # On AMD, a tile that is too small for the TF32 instruction gets the float32 one.
        types = (type, "fp32") if type == "tf32" else (type,)
        for each in (
            x for wanted in types for x in self.target.instructions if wanted in (x.type, *x.widens)
        ):
            right = each.family.name == family and each.name in self.mnemonics
            if right and (family != "MFMA" or not sizes or str(each.shape) == "x".join(sizes.groups())):
                return each.name.replace("nN", f"n{sizes[2]}") if sizes else each.name
        return family


def _multiplied(operation: str) -> str:
    """Return the type that a dot in the IR multiplies, as the hardware table names it."""
    element = re.findall(r"<(?:\d+x)+(\w+)", operation)[0]
    is_tf32 = element == "f32" and (operation.startswith("ttng") or "inputPrecision = tf32" in operation)
    return "tf32" if is_tf32 else _TYPES.get(element, element)
