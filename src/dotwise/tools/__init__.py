"""The tools behind the `dotwise` command, and `tune`."""
