"""From a shape to a result: the plan, the Triton kernels that carry it out, and the CPU path."""
