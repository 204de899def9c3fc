"""The kernels of attention. The package `dotwise.ops.attention` says how they fit together."""
