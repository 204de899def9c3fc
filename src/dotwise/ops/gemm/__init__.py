"""Matrix products: their plans, the Triton kernels that carry those out, and the CPU path."""
