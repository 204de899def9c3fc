"""Factorisations and solves. Each kind of call has a `Kind`: its results, algorithm, estimates and judge.

An algorithm is written once, over a few **steps** on blocks: copy, update, substitute, swap, reflect and
factorise. `steps.py` does them in PyTorch operations, `pipeline.py` on the kernels, and `cost.py` adds up
their estimated times. An update is the product's split, kernel and guard, in place. The guard needs the old
values of the tiles that it redoes, so a kernel first copies those, and only those.

- A solve halves the triangle until a block has a few hundred rows, so that most FLOPs are in a few large
  updates. A block is solved by substitution in float64.
- In Cholesky, PyTorch factorises a block on the diagonal. A solve gives the panel below it, and an update of
  one triangle the rest. The inverse is a solve and a symmetric product, which skip the half that is zero.
- In LU, cuSOLVER factorises a panel, which is bound by latency. So the next panel runs on a stream of high
  priority, beside the update, which leaves it 30% of the SMs. That takes a seventh off at 16384 rows, and
  would gain Cholesky 3% at most.
- The SVD takes the eigenvectors of a Gram matrix in float64, and again for the singular values that it cannot
  resolve. Least squares takes the normal equations in float64, shifted if Cholesky fails.
- QR of a batch applies Householder's reflections in float64, 16 columns at a time in a program's registers.
  A tall QR reduces the rows below the top square to a triangle, by Cholesky QR twice. Reflections of those
  two squares then give LAPACK's signs. In any other QR, cuSOLVER factorises a panel, and updates apply it.

These designs of a tall QR are left out, for what they do on an H200:

- Signs from an LU gain a quarter, but an LU cannot tell where LAPACK leaves a column's sign alone.
- One pass of Cholesky QR gains as much, but keeps Q orthogonal only for small condition numbers.
- Reflections in float32 or without forming Q, a Gram matrix straight from float32, and replaying the
  launches as a CUDA graph each gain about 5% or less.
- Our own kernel for the reflections of one matrix takes nearly three times as long as cuSOLVER's.
"""
