"""The very bits that a GPU's dot gives, computed on a CPU.

A NaN stands for any NaN. A GPU's last bits differ in two cases: a `tl_dot` with K under 16 may use FMA, and
Triton reorders K where a kernel widens a 16-bit tile to float32 for an `mma` instruction. The emulator takes
under 16 MiB beyond the result and copies of the operands.

Under `pytest --dotwise-target`, Triton's interpreter changes in these ways too:

- `acc += tl.dot(a, b)` accumulates inside the dot, as the compiler makes it unless the product has a second
  use.
- bfloat16 dots work, casts to bfloat16 round to nearest, and `tl.fma` rounds once. Dots of float64, and with
  a warning of 8-bit floats, stay the interpreter's.
- `libdevice`'s usual functions run, and so does an alias such as `exp = tl.exp`.
- Triton's driver and `torch.cuda` give the target's name, capability and shared memory, unless the machine
  has a GPU. There are 4 SMs, so a persistent kernel loops on a small problem.
"""

from dotwise.emulate.product import matmul

__all__ = ["matmul"]
