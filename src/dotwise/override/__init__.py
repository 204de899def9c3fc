"""The drop-in: dotwise in place of the kernels behind PyTorch's own operators."""
