"""PyTorch's dtypes, as dotwise groups them and as Triton names them."""

import torch

FLOATS_OF_16_BITS = (torch.float16, torch.bfloat16)
"""The 16-bit floats."""

UP_TO_FLOAT32 = (torch.float32, *FLOATS_OF_16_BITS)
"""The floats that mix in one product, since float32 holds all of their values."""

TRITON_TYPES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "u8",
}
"""Triton's name for each dtype that a kernel takes."""
