"""Code that every operator shares: splitting float32 rows into scaled pieces, and the guard's test."""
