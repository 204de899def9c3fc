"""Matrix products: their plans, the Triton kernels that carry those out, and the CPU path.

The **presplit** kernels multiply pieces that one launch has cut from both operands, in any strides, and laid
along K. So one loop serves all layouts, and every named scheme but "ieee" takes it.

- On Hopper, float16 pieces get a persistent kernel in Gluon, with the same bits. A producer warp loads by
  TMA while eight warps multiply.
- From about 768 to 1024 a side, 64x64 tiles fill the GPU. They hold the guard too, which saves a launch.
- For a level's `x @ x.T`, one operand is split, and each tile of the lower triangle is stored twice.

The **streamed** kernels split the larger operand in registers, and so read it only once. Its scale follows
each row's running maximum. It must be readable 16 bytes at a time.

- Their form in Gluon has the same bits. TMA reads the operand, which may therefore have one batch dimension
  and no overlapping rows.
- Where one side is up to about 1024, a tile of 192 or 256 columns splits each block once for both halves.
- For a small result of a long K, the kernel splits B too, into shared memory, and there is no split pass.

With few tiles and a long K, any of them runs with **split-K**. The slices run as batches with scales of their
own, and a last launch adds them in a fixed order, with no atomics. The **fma** kernel is a plain float32
chain, for "ieee" and for a level that PyTorch is set too coarse for. An operand with its batch innermost, as
`einsum` makes of channels-last tensors, is first gathered into rows. PyTorch copies it too, and takes longer.

A 16-bit value that is not faint is one exact piece, so **16-bit operands** need two products or one. The
split and the streamed kernels read them as they are, and widen them in registers.

- The presplit kernel in Gluon skips a low piece wherever the split's flags say that it is zero, for 128 rows
  at a time. That changes no bit, and serves float32 operands that hold 16-bit values too.
- A level's other kernels are compiled without the low pieces of a 16-bit operand, and the guard allows for
  the larger loss of its faint values. On float32 operands they skip nothing.

A **grouped** product takes the presplit kernels, which find each tile's group on the device. The host never
learns the groups' sizes, so every group's matrix is split, even an empty one's.

A K under 128 goes to PyTorch, whose typical error is as small there. From 128 to 255 the main product leaves
the tensor cores twice as often, which keeps the error under cuBLAS's on data of one sign.

The pieces of an operand take four bytes a value, and a broadcast or streamed operand is not copied.
Each row adds 16 bytes of statistics and its padding to 16 values, and a descriptor up to 128 KiB. Split-K
adds a float32 result and statistics for each slice, and pads K to whole slices. A gathered operand, and a
transposed B under "ieee", take their own size again.

These designs are left out, for what they do on an H100:

- Overlapping the split pass with the product hides nothing, since both are bound by the card's power.
- Splitting large squares in registers makes the tensor cores wait, which costs a quarter or more.
- Two parts of 64 columns would hide each other's waits, but products that narrow take a tenth longer.
- The next block cannot be split while the tensor cores work. A warp's loads from shared memory queue behind
  its products, registers run short, and a third warpgroup does not help.
- Reading an operand once across its rows needs blocks 16 or 32 bytes wide, which is no faster than two reads.
- Testing each block for low pieces in the streamed kernel costs other data 10% to 15% on an H200, since the
  branches keep the split from overlapping with the sums. In the portable presplit kernel, a loop for each
  case makes Triton 3.9 wait after every product.
- Strassen's method gains under a tenth even at 16384 a side. It errs half as much again, and its bound is
  only normwise.
"""
