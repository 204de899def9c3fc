"""What every operator runs on: PyTorch's settings, compiling and launching, self-checks and fallbacks."""
