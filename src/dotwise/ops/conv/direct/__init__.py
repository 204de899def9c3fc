"""Direct convolutions in plain float32, for layers with too few channels to pay for a split."""
