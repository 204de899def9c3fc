"""`dotwise lint`: reads source, never runs it, and imports neither PyTorch nor Triton."""
