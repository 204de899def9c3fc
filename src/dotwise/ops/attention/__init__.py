"""Fused attention, forward and backward. docs/bounds.md has its scales and its guard.

Each main kernel **holds** a tile of one operand, which it splits itself. It **streams** blocks of two others
past that tile, which a split pass has cut beforehand. A last launch redoes in float64 what the guard flags.

- The forward pass splits K and V, and a tile of queries gives the output.
- The backward pass splits K and V, and a tile of queries gives their gradient. It then splits Q and the
  output's gradient, and a tile of keys gives the other two gradients.

So the backward pass computes the scores twice and adds nothing up between programs, which makes it
deterministic. For heads of over 64, registers cannot hold two sums, and the values' gradient gets a launch of
its own. The steps in `kernels/` serve both the portable kernels and those in Gluon. The latter are
persistent, with a producer warp and two or three consumer warpgroups, and `schedule.py` picks the order that
shares causal tiles out evenly.

Only PyTorch's log-sum-exp is saved, and the backward pass adds each row's weights up again. So huge scores
keep their gradient, and either pass can be PyTorch's. In ring attention a call lacks some of a row's keys.
Its sum then falls short of the saved one by more than rounding explains, and the saved one is used. Dropout
keeps a weight by the product of two random odd numbers, its query's and its key's.

The drop-in meets attention twice. `whole.py` takes an eager call above autograd, before PyTorch picks a
kernel. `aten.py` takes PyTorch's fused operators, which compiled graphs, DTensor and `torch.func` call. With
dropout a compiled graph holds `dotwise::attention` instead, so that both passes drop the same weights.

These designs are left out, for what they do on an H100:

- Summing a bias's gradient over the batch in a fixed order would tie each program to one tile of the bias,
  and a redo could not replace one head's share. Other ways to store that gradient gain under 4%.
- Skipping the tests for a mask's edge in whole blocks takes a second branch, which spills registers.
"""
