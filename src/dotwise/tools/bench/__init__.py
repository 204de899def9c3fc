"""The benchmark: speed and error of dotwise beside its peers."""
