"""`dotwise.tune`: which modules need float32, and which can do with less."""
