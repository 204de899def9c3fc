"""What every operator runs on: PyTorch's settings, compiling and launching, self-checks and fallbacks.

**Failures.** A plan names its kernels. One that fails to build is barred, by its name, scheme and tile, and
`follow_route` in `ops/base.py` routes the call again, so a plan that is left must still beat PyTorch. Only an
error from Triton counts as a failed build, and a kernel that needs more tensor memory than a card has. Any
other is a fault of ours, and is raised.

**Probes.** The hardware table lists the versions of Triton on which each architecture has passed the GPU
tests. On any other pair, or under another assembler than Triton's, `selfcheck.py` first runs a problem of two
tiles each way. It compiles to the very same binaries, because it keeps the real one's strides of 0 and 1 and
what divides its sizes and addresses. Its data reach each branch of the guard, and make a lost product add up.
If it fails, those kernels are barred together, since it cannot tell which was wrong. The probe has a stream
and a random generator of its own, so on NVIDIA it can run while a CUDA graph is being captured.

**Sizes.** `symbolic.py` runs the code that describes launches once on symbols, and records it as a formula. A
new shape that meets the formula's conditions gets its grids, strides and offsets from it, and any other gets
a variant of its own. Launch code uses `larger` and `smaller`, since `max` and `min` would add a condition.

**Launches.** On NVIDIA, `driver.py` calls CUDA's driver if the kernel's assembly declares exactly the
parameters that it expects. It loads the binary too, so it needs no C compiler. Triton launches otherwise,
while a profiler of Triton's listens, and under a Triton newer than the table's. All of a call's scratch
memory is one raw allocation. `graphs.py` replays repeated calls, but not inside a program's own capture.

**Compiling.** `compiling.py` compiles a call's own kernels in threads, while the call waits. Kernels that
will be needed later go to a helper process: the call's backward pass, and with eight idle cores the kernels
that most transformers need. The helper starts only when a kernel is missing from the cache, and under
`torchrun` each rank takes its share of the cores.

A product has a kernel for each layout, alignment, dtype and kind of bias. Attention has three forward and
five or six backward, for each head size, kind of mask and scheme, and for dropout. A convolution starts with
five or six, a recurrent layer with two and its products', and a factorisation with ten to twenty.
"""
