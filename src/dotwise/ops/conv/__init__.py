"""Convolutions. They stay PyTorch's, and the report counts them."""
