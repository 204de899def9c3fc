"""The kernels that factorisations and solves need beside the product's."""
