"""Code that every operator shares: splitting float32 rows into scaled pieces, and the guard's test.

The split records four **row statistics**: the row's scale, how many faint values it holds, its weight, and
where its nonzero value is if it has only one. A kernel that splits in registers keeps running statistics, in
the first tile of each row. A tile with no unusual row is stored and done.

After large tiles the guard is a launch of its own, which ends at once unless the split has raised a **flag**.
A flag is up if it holds the call's **epoch**, a counter, so none needs clearing. Most unusual tiles pass a
quick test. Any other is read back and judged element by element:

- A row or column with one nonzero value gets the one float32 product. Two pieces hold only 23 bits, so
  `A @ I` would otherwise change a quarter of A.
- An element that fails the test is recomputed in float64: one by one if a strip of 32 rows has at most 16,
  else by a float64 dot, which on Hopper outruns float32's FMA.
- Before that dot, a level and a factorisation recompute a large tile in bfloat16 pieces, and leave to float64
  only what fails a second test. A named scheme does not, since an element's bits would depend on its
  neighbours.

`alpha`, `beta` and a bias are applied as a tile is stored. The guard takes them off again to judge the
product, so the bias of an in-place form is copied first. Where every tile would be recomputed, the product is
wasted, and `sampling.py` finds that out beforehand.

Kernels here and in `ops/` work round these traps of Triton's:

- A tuple that holds constants must not be nested in another, and nested tuples cannot be assigned to, in 3.6.
- A constant that a function returns becomes a tensor in 3.6, and in Gluon a branch on it crashes.
- An attribute of a constant needs `tl.constexpr` before it bounds a loop, gives a shape, stands in a tuple
  that is passed to a Triton function, or is passed on as a string.
- In 3.6 a kernel's key in the cache depends on which of its callees were hashed before it, so
  `language/keys.py` hashes those first.
- Small loads are repeated in every layout that uses them. That is why the guard works from memory and not
  from the accumulator.
- Unless Triton can see which dimension of a load is contiguous, it may lay the lanes along either, and
  versions differ: 3.6 takes the first, and 3.9 the last. `load_flat` fixes the order by a flat load, and
  `lanes_down` by a hint, which keeps the swizzle of a dot's operand.
- The interpreter cannot join a scalar comparison to a mask with `&`. Those of 3.7 and 3.8 fail on a constant
  to the left of a tensor in arithmetic.
- The interpreter cannot multiply bfloat16 and truncates casts to it, so it gets float32 pieces and results.
- On sm_100 each product in a chain takes buffers of its own, so three-piece schemes use small tiles. Before
  3.8 recomputing a tile does not fit there, and is left out.
- 3.6's ptxas reuses the registers of a product's operand that a loop leaves unchanged, which
  `rewrite_registers` in attention's kernels prevents. 3.9's copies such an operand, so its tiles of
  attention, and its widest streamed ones, keep more in shared memory.
- Whether a product and a sum are fused changes bits, and its default changes in 3.10. Every launch states it.
"""
