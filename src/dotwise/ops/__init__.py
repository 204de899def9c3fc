"""The operators, one folder each. `base.py` says what an operator gives, and `names.py` lists them."""
