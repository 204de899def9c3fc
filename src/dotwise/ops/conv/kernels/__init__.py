"""The kernels of convolutions, and the steps that they share."""
