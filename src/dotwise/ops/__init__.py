"""The operators, one folder each. `base` says what an operator gives, and `registry` lists them."""
