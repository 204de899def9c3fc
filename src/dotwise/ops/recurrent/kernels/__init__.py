"""The kernels that run all steps of a recurrent layer."""
