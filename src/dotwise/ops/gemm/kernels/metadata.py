"""Launch metadata for Triton's profiler.

The last of an extent's `batch` sizes counts the slices of K.
"""

from typing import Any


def describe_product(grid: tuple, kernel: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a product kernel's name and its useful FLOPs."""
    out, extent = arguments["out"], arguments["extent"]
    flops = 2.0 * out.rows * out.columns * extent.k
    for size in extent.batch[:-1]:
        flops *= size
    return {"name": f"{kernel.name} {out.rows}x{out.columns}x{extent.k}", "flops32": flops}
