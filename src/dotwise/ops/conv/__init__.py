"""Convolutions, with a route of its own for each pass.

- **fprop** is a forward pass, or a transposed layer's input gradient.
- **dgrad** is an input gradient, or a transposed layer's forward pass.
- **wgrad** is a weight's gradient. It runs in slices of the pixels, which are then added up.

The split writes an image's pieces pixel by pixel, with zeros for the padding between lines and images. Each
**tap** of a filter is then the same matrix, moved by a number of rows, so the product's loop runs over taps
and chunks of channels with no mask. A stride deals the pixels out to **phases**, each with such a matrix, and
in dgrad each phase of the result has its own taps. `grid.py` has that arithmetic.

A pass has five launches: a table of each tap's move, the scales, the split, the product and the guard. Wgrad
adds its slices up before the guard, and again after it if anything was redone. A scale must be the same over
a whole sum, and windows overlap, so an image has one scale. The guard is the product's test with a window as
the row: the split counts each pixel's faint values, and the guard adds them up over the taps.

What the tensor cores' truncation takes is given back as a tile is stored. Blocks of 32 would only halve that
loss. Starting every other block from the negative of the one before would cancel it, but doubles their share
of the bound.

Two kinds of pass do without those kernels. `pointwise.py` runs a filter of one tap, one as large as the
image, or a patch embedding as a plain product, which gives no truncation back. The kernels in `direct/` read
the operands where they lie, and need no guard. There a depthwise pass is a chain of FMA for each value, which
skips the padding as PyTorch's own depthwise kernels do. Any other wgrad can be an implicit GEMM on the
float64 tensor cores. On such small tiles those beat FMA three times over, and `tl_dot` at "highest" too.

A route sets the estimate of `cost.py` against cuDNN's at its best, from `baseline.py`. The forward hook is on
`_convolution`, which eager, compiled and traced calls all reach. Under `assign`, or an `enabled` inside
compiled code, a graph holds `dotwise::convolution` and `dotwise::convolution_backward`.
"""
