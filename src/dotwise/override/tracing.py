"""`enabled` inside a compiled function, whose graph must hold what the drop-in would have done."""

from typing import Any

from torch import Tensor

from dotwise.ops.registry import OPERATORS
from dotwise.override.hooks import precision_for
from dotwise.runtime import compat


class Rewriting(compat.DispatchMode):
    """Writes dotwise's operators into the graph that is being recorded, in place of PyTorch's."""

    def __init__(self, precision: str | None) -> None:
        super().__init__()
        self.precision = precision
        self.taken = {name: (each, taken) for each in OPERATORS for name, taken in each.taken.items()}

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: tuple = (), options: Any = None
    ) -> Any:
        options = options or {}
        if (found := self.taken.get(compat.aten_name(function))) is None:
            # In inference mode, `linear` and its like arrive whole.
            with self:
                result = function.decompose(*arguments, **options)
            return function(*arguments, **options) if result is NotImplemented else result
        operator, taken = found
        tensors, call = [x for x in arguments if isinstance(x, Tensor)], taken.parse(*arguments, **options)
        precision, reason = precision_for(self.precision, tensors[0].device.type, operator)
        if not all(isinstance(x, compat.TRACED) for x in tensors):
            # A subclass such as DTensor makes calls on its plain parts, which come here in their turn.
            return NotImplemented
        result = None if reason or call.obstacle() else call.trace(precision)
        return function(*arguments, **options) if result is None else result
