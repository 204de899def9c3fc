"""`enabled` and `assign` inside a compiled function, whose graph must hold what the drop-in would do."""

from typing import Any

from torch import Tensor

from dotwise.ops.registry import find_taken
from dotwise.override.hooks import ON_CPU, Choice, precision_for
from dotwise.runtime import compat
from dotwise.runtime.tags import Tags


class Rewriting(compat.DispatchMode):
    """Writes dotwise's operators into the graph that is being recorded, in place of PyTorch's."""

    def __init__(
        self, precision: str | None, ops: tuple[str, ...] | None = None, assigned: bool = False
    ) -> None:
        """An `assigned` precision also holds for dotwise's own functions that are given none."""
        super().__init__()
        self.precision, self.assigned, self._choice = precision, assigned, Choice(True, precision, ops)

    def end(self) -> None:
        self.__exit__(None, None, None)

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: tuple = (), options: Any = None
    ) -> Any:
        options = options or {}
        if self.assigned and function.namespace == "dotwise" and arguments[-1] is None:
            # The last argument of each of our operators is its precision.
            arguments = (*arguments[:-1], self.precision)
        if (found := find_taken(compat.aten_name(function))) is None:
            # In inference mode, `linear` and its like arrive whole.
            with self:
                result = function.decompose(*arguments, **options)
            return function(*arguments, **options) if result is NotImplemented else result
        operator, taken = found
        if not self._choice.covers(operator):
            return function(*arguments, **options)
        tensors, call = [x for x in arguments if isinstance(x, Tensor)], taken.parse(*arguments, **options)
        precision, reason = precision_for(self.precision, tensors[0].device.type, operator)
        if not all(isinstance(x, compat.TRACED) for x in tensors):
            # A subclass such as DTensor makes calls on its plain parts, which come here in their turn.
            return NotImplemented
        # A module's level is written on the CPU too, or a scheme further out would take the call.
        left = reason and not (self.assigned and reason == ON_CPU)
        result = None if left or call.obstacle() else call.trace(precision)
        return function(*arguments, **options) if result is None else result


_claimed = Tags[bool]()


class AssignedRewriting(Rewriting):
    """For a module's forward pass. The nodes that it makes rewrite their backward pass in turn."""

    def __init__(self, precision: str | None) -> None:
        super().__init__(precision, assigned=True)
        self._first, self._results = compat.next_node_number(), list[Any]()

    def end(self) -> None:
        super().end()
        for node in _claimed.spread(self._results, range(self._first, compat.next_node_number()), True):
            _hold(node, Rewriting(self.precision, assigned=True))

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: tuple = (), options: Any = None
    ) -> Any:
        result = super().__torch_dispatch__(function, types, arguments, options)
        self._results.append(result)
        return result


def _hold(node: Any, mode: Rewriting) -> None:
    def before(_: Any) -> None:
        mode.__enter__()

    node.register_prehook(before)
    node.register_hook(lambda *_: mode.end())
