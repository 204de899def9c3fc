"""The three main kernels in Gluon, for Hopper."""
