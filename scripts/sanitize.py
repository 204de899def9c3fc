"""Launch each kernel on a small problem with ragged edges, for NVIDIA's sanitizer to watch.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m scripts.sanitize [PLAN...]

The variable gives each buffer an allocation of its own, so that a stray access is seen. The plans are named
as in tests/support.py, "gather" is the copy of channels-last operands, "narrow" has 16-bit operands,
and "grouped", "attention", "convolution", "direct" and "recurrent" are all the kernels of those.

These reports are false alarms:

- racecheck flags the bytes by which Triton gives the warps of a Gluon kernel their roles. It flags them in a
  kernel that holds nothing but a barrier too.
- racecheck flags the column factors that one group of warps hands to the other, when the streamed kernel
  splits both operands. The group meets at a barrier, and then one thread signals the other group. The tool
  does not follow that chain, even in ten lines of CUDA. The report vanishes if every thread signals, and
  delaying warps changes no bit unless the barrier is taken out.
- initcheck flags the split's flags, which by design are never cleared.
"""

import sys
from dataclasses import replace
from functools import partial
from itertools import cycle, product

import torch

import dotwise
from dotwise.hardware import TARGETS
from dotwise.ops.conv.plan import SHAPES
from dotwise.ops.gemm.groups import index_groups
from dotwise.runtime.launch import Launch
from tests.ops.attention.support import assert_within_bound, draw
from tests.ops.conv import test_direct as direct
from tests.ops.conv.support import LAYOUTS, assert_right
from tests.ops.conv.test_kernels import RAGGED, assert_tile_is_right
from tests.ops.gemm import test_grouped as grouped
from tests.ops.gemm.test_narrow_operands import awkward
from tests.ops.recurrent.support import LAYERS, assert_like_float32, with_gradients
from tests.support import (
    PLAN_NAMES,
    assert_float32,
    assert_within_hosts_bound,
    get_plan,
    hopper_plans_for,
    run_plan,
)


def attend() -> None:
    """Run attention with a head for the guard to redo. Heads of 80 take the values' gradient apart."""
    for size, kind in ((32, "causal"), (32, "bias"), (32, "dropout"), (64, "boolean"), (80, "causal")):
        tensors = draw("cuda", 203, 141, size, heads=4, key_heads=2)
        tensors[1][0, 1, -1], tensors[2][0, 1, -1] = 0, 1e20
        mask = torch.randn(1, 4, 203, 141, device="cuda")
        tensors += {"bias": [mask], "boolean": [mask > -1]}.get(kind, [])
        assert_within_bound(
            "fp16x3", tensors, is_causal=kind == "causal", dropout_p=0.2 * (kind == "dropout")
        )


def convolve() -> None:
    """Run each tile of the convolution, with the layouts in turn."""
    tiles = [*product(("fp16x3", "fp16x1"), [True], range(len(SHAPES[3]))), ("fp16x3", False, 0)]
    for tile, layout in zip(tiles, cycle(LAYOUTS.values())):
        assert_tile_is_right(RAGGED, RAGGED.draw("cuda", layout), *tile)


def convolve_directly() -> None:
    for layer, layout in (direct.DEPTHWISE | direct.OTHERS).values():
        tensors = layer.draw("cuda", LAYOUTS[layout])
        assert_right(direct.run(layer, tensors), layer, tensors, "ieee")


def recur() -> None:
    """Run each kind of layer by tiles, and at "highest" with its weight in registers."""
    unaligned = (partial(torch.nn.GRU, 24, units) for units in (33, 34))
    for make, precision in product((*LAYERS.values(), *unaligned), ("fp16x3", "highest")):
        layer, x = make().cuda(), torch.randn(5, 5, 24, device="cuda")
        with dotwise.enabled(precision, ops=["recurrent"]):
            found = with_gradients(layer, x, "packed")
        assert_like_float32(found, layer, lambda *x: with_gradients(*x, "packed"), x)


def multiply_narrow() -> None:
    a, b = (awkward(rows, 200, torch.bfloat16) for rows in (264, 136))
    for name, other in product(("presplit", "hopper", "hopper-wide"), (b, b.float() * 1.1)):
        plan = replace(get_plan(name), drops_low_pieces=name != "presplit")
        assert_within_hosts_bound(run_plan(plan, a, other.T), a, other.T, plan.scheme.name)


def multiply_groups() -> None:
    for kind, name in product("mnk", ("presplit", "small")):
        (a, b), ends = grouped.operands(kind), grouped.ends_of(grouped.SIZES)
        result = grouped.run(a, b, ends, name)[0]
        for x, y, place in index_groups(kind, ends.tolist()):
            assert_float32(result[place], a[x], b[y])


def main(names: list[str]) -> None:
    # Each program of a persistent kernel must take several tiles, as it does of a large problem.
    Launch.grid = lambda launch, _: min(launch.programs, 2) if launch.programs_per_sm else launch.programs
    operators = {
        "narrow": multiply_narrow,
        "grouped": multiply_groups,
        "attention": attend,
        "convolution": convolve,
        "direct": convolve_directly,
        "recurrent": recur,
    }
    for name in names or [*PLAN_NAMES, *hopper_plans_for(TARGETS["sm_90"]), "gather", *operators]:
        if name in operators:
            operators[name]()
        elif name == "gather":
            for channels, depth in ((72, 68), (9, 5)):
                a = torch.randn(7, depth, channels, device="cuda").permute(2, 0, 1)
                dotwise.testing.assert_matmul_close(
                    dotwise.matmul(a, a.mT, precision="fp16x3"), a, a.mT, precision="fp16x3"
                )
        else:
            a, b, plan = (
                torch.randn(264, 200, device="cuda"),
                torch.randn(200, 264, device="cuda"),
                get_plan(name),
            )
            # A row for the guard to redo, and one with a single term.
            a[5, 0], b[0], a[7, :-1] = 1e20, 0, 0
            result = run_plan(plan, a, b).cpu()
            dotwise.testing.assert_matmul_close(result, a.cpu(), b.cpu(), precision=plan.scheme.name)
        print(name, "ran")


if __name__ == "__main__":
    main(sys.argv[1:])
