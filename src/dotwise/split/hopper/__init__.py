"""Steps in Gluon that the warp-specialised kernels share."""
