"""What the `dotwise` command runs."""
