"""Float32 products, attention, convolutions and solvers at tensor-core speed, with an explicit precision.

Importing this package loads neither PyTorch nor Triton: each name is imported on first use.

PYTEST_DONT_REWRITE keeps pytest from warning when a program has imported this before pytest loads its plugin.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dotwise import emulate as emulate
    from dotwise import testing as testing
    from dotwise.ops.attention.api import scaled_dot_product_attention
    from dotwise.ops.gemm.api import explain, linear, matmul
    from dotwise.override.assignment import assign
    from dotwise.override.scopes import enabled
    from dotwise.override.switch import disable, enable
    from dotwise.runtime.level import current_dot_precision, current_level
    from dotwise.runtime.settings import (
        has_fast_reduced_precision_fp32_dot,
        is_tf32_supported,
        torch_fp32_precision,
    )
    from dotwise.tools.run.api import report
    from dotwise.tools.tune.api import tune

__version__ = "0.1.0"
__all__ = [
    "assign",
    "current_dot_precision",
    "current_level",
    "disable",
    "enable",
    "enabled",
    "explain",
    "has_fast_reduced_precision_fp32_dot",
    "is_tf32_supported",
    "linear",
    "matmul",
    "report",
    "scaled_dot_product_attention",
    "torch_fp32_precision",
    "tune",
]

_HOMES = {
    "assign": "override.assignment",
    "current_dot_precision": "runtime.level",
    "current_level": "runtime.level",
    "disable": "override.switch",
    "enable": "override.switch",
    "enabled": "override.scopes",
    "explain": "ops.gemm.api",
    "has_fast_reduced_precision_fp32_dot": "runtime.settings",
    "is_tf32_supported": "runtime.settings",
    "linear": "ops.gemm.api",
    "matmul": "ops.gemm.api",
    "report": "tools.run.api",
    "scaled_dot_product_attention": "ops.attention.api",
    "torch_fp32_precision": "runtime.settings",
    "tune": "tools.tune.api",
}
_MODULES = ("emulate", "testing")


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that importing dotwise does not import PyTorch."""
    if name in _MODULES:
        return import_module(f"dotwise.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'dotwise' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"dotwise.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
