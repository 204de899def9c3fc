"""The Triton kernels, one file to a family, and the steps that they share."""
