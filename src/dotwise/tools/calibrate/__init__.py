"""`dotwise calibrate`: check the kernels on a card, and fit its rates."""
