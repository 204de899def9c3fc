"""Call the two libraries' own functions, forward and backward, and compile the kernels that a fix touched.

    launches.py TARGET DTYPE KERNELS.json

Nothing runs, so it needs no GPU. check.py starts it under `dotwise inspect`, which lists the dots.
"""

import json
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from triton import JITFunction
from triton.compiler.errors import CompilationError

from dotwise.emulate.machine import standing_in
from dotwise.hardware import TARGETS
from dotwise.runtime.untimed import untimed_autotuning

TOKENS, HEADS, WIDTH = 64, 2, 64
SHAPES = {
    "x": (1, TOKENS, HEADS, WIDTH),
    "g": (1, TOKENS, HEADS),
    "e": (1, TOKENS, HEADS, 1),
    "h": (HEADS, WIDTH),
    "p": (HEADS * WIDTH, HEADS * (HEADS + 2)),
    "b": (HEADS * (HEADS + 2),),
    "s": (),
}
"""A capital stands for the same in float32."""

ASCEND_WALL = "fla.ops.wall_attn.backends.triton_ascend.parallel"
PROGRAMS: list[tuple[str, str, dict[str, Any]]] = [
    ("fla.ops.abc.chunk:chunk_abc", "xxxx", {}),
    ("fla.ops.based.parallel:parallel_based", "xxx", {}),
    ("fla.ops.gated_oja_rule.chunk:chunk_gated_oja_rule", "xxxXg", {}),
    ("fla.ops.gated_oja_rule2.chunk:chunk_gated_oja_rule2", "xxxXxx", {}),
    ("fla.ops.gdn2.chunk:chunk_gdn2", "xxxXxx", {}),
    ("fla.ops.generalized_delta_rule.dplr.chunk:chunk_dplr_delta_rule", "xxxxxX", {"safe_gate": True}),
    ("fla.ops.generalized_delta_rule.dplr.chunk:chunk_dplr_delta_rule", "xxxxxX", {"chunk_size": 64}),
    ("fla.ops.gka.chunk:chunk_gka", "xxxG", {"num_iter": 2}),
    ("fla.ops.kda.chunk:chunk_kda", "xxxXg", {"safe_gate": True, "lower_bound": -5.0}),
    ("fla.ops.precond_kda.chunk:chunk_precond_kda", "xxxXGgg", {"solve_tril_precision": "ieee"}),
    ("fla.ops.rwkv6.chunk:chunk_rwkv6", "xxxXh", {}),
    ("fla.ops.ttt.chunk:chunk_ttt_linear", "xxxhhe", {}),
    ("fla.ops.ttt.fused_chunk:fused_chunk_ttt_linear", "xxxhhe", {}),
    ("fla.ops.wall_attn.parallel:parallel_wall_attn", "xxxX", {}),
    ("liger_kernel.ops.mhc:LigerMHCCoeffsFunction", "xPBSSS", {}),
    (f"{ASCEND_WALL}:parallel_wall_attn_fwd_npu", "xxxX", {"sink_bias": None, "scale": 0.125}),
    (f"{ASCEND_WALL}:parallel_wall_attn_bwd_npu", "xxxxXGx", {"scale": 0.125}),
]
MHC_SETTINGS = (True, 2, 1e-6, 0.0, 1e-6, 2.0)


def call(name: str, inputs: str, keywords: dict[str, Any], dtype: torch.dtype) -> None:
    module, _, attribute = name.partition(":")
    function = getattr(import_module(module), attribute)
    tensors = [
        torch.zeros(
            SHAPES[each.lower()], dtype=dtype if each.islower() else torch.float32, requires_grad=True
        )
        for each in inputs
    ]
    result = (
        function.apply(*tensors, *MHC_SETTINGS)
        if isinstance(function, type)
        else function(*tensors, **keywords)
    )
    output = result[0] if isinstance(result, tuple) else result
    if output.requires_grad:
        output.sum().backward()


def compiling(
    run: Callable[..., Any], wanted: set[tuple[str, str]], compiled: set[str]
) -> Callable[..., Any]:
    def compile_only(kernel: JITFunction, *arguments: Any, warmup: bool, **keywords: Any) -> None:
        name = kernel.fn.__module__, kernel.fn.__name__
        # Once is enough, and the arguments of the others must still fit their parameters.
        kernel.signature.bind(*arguments, **{x: keywords[x] for x in keywords.keys() & set(kernel.arg_names)})
        if name in wanted and ":".join(name) not in compiled:
            try:
                run(kernel, *arguments, warmup=True, **keywords)
                compiled.add(":".join(name))
            except CompilationError as error:
                # No fix writes this. It is the library's own DW002, which --fix-findings leaves.
                if "Got tf32x3" not in str(error):
                    raise

    return compile_only


def main(target: str, dtype: str, listed: str) -> None:
    wanted, compiled = set(map(tuple, json.loads(Path(listed).read_text()))), set[str]()
    with (
        standing_in(TARGETS[target]),
        untimed_autotuning(),
        patch.object(JITFunction, "run", compiling(JITFunction.run, wanted, compiled)),
    ):
        for program in PROGRAMS:
            call(*program, getattr(torch, dtype))
    print(f"{len(compiled)} kernels compiled for {target}")


if __name__ == "__main__":
    main(*sys.argv[1:])
