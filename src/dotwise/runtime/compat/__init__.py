"""Every private name of PyTorch's that dotwise uses, in one module for each feature that rests on them.

A name that a release of PyTorch lacks costs that feature alone, with one warning. `feature.py` says how.
"""
