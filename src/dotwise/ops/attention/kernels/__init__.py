"""The kernels of attention. docs/design.md says how they fit together."""
