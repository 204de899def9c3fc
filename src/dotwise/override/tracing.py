"""`enabled` and `assign` inside a compiled function, whose graph must hold what the drop-in would do.

A `Choice` holds a precision and the operators that it covers. A call is taken if dotwise has an operator for
it. In a graph, the precision `DROP_IN` stands for whatever is in force when the graph runs. `Tags` keep one
value for each autograd node, and `spread` tags the nodes that lead to some results.
"""

from typing import Any

from torch import Tensor

from dotwise.numerics.schemes import is_finer_than_tf32
from dotwise.ops.registry import find_taken
from dotwise.override.casts import check_traced
from dotwise.override.hooks import ON_CPU, precision_for
from dotwise.override.kernels.marking import call_marked
from dotwise.runtime.choices import DROP_IN, Choice
from dotwise.runtime.compat import dispatcher, nodes, tracers
from dotwise.runtime.tags import Tags


class Rewriting(tracers.DispatchMode):
    """A dispatch mode that writes dotwise's operators into the graph being recorded, in place of
    PyTorch's."""

    supports_higher_order_operators = True

    def __init__(
        self, precision: str | None, ops: tuple[str, ...] | None = None, assigned: bool = False
    ) -> None:
        """Make the mode. An `assigned` precision also holds for dotwise's own functions that are given
        none."""
        super().__init__()
        self.precision, self.assigned = precision, assigned
        self._choice = Choice(on=True, precision=precision, ops=ops)

    def end(self) -> None:
        self.__exit__(None, None, None)

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: tuple = (), options: Any = None
    ) -> Any:
        options = options or {}
        if isinstance(function, tracers.HigherOrderOperator):
            # It holds a graph or Triton kernels, whose dots are marked if they need float32's accuracy.
            return call_marked(function, self._choice, arguments, options)
        if self.assigned:
            # This raises for a product that cannot give float32, such as a quantised one.
            check_traced(function, arguments)
        # The last argument of each of our operators is its precision.
        if function.namespace == "dotwise" and arguments[-1] in (DROP_IN, *[None] * self.assigned):
            arguments = (*arguments[:-1], self.precision)
        if (found := find_taken(dispatcher.aten_name(function))) is None:
            if function.namespace == "prim":
                return function(*arguments, **options)
            # In inference mode, `linear` and its like arrive whole.
            with self:
                result = function.decompose(*arguments, **options)
            return function(*arguments, **options) if result is NotImplemented else result
        operator, taken = found
        if not self._choice.covers(operator.name):
            return function(*arguments, **options)
        tensors, call = [x for x in arguments if isinstance(x, Tensor)], taken.parse(*arguments, **options)
        # A `reason`, such as that the tensors are on the CPU, leaves the call to PyTorch.
        precision, reason = precision_for(self.precision, tensors[0].device.type, operator)
        if not all(isinstance(x, tracers.TRACING_SUBCLASSES) for x in tensors):
            # A subclass such as DTensor makes calls on its plain parts, which come here in their turn.
            return NotImplemented
        # A level is written on the CPU too, or a scheme further out would take the call.
        left = reason and not (self.precision and reason == ON_CPU)
        result = None if left or call.why_declined() else call.trace(precision)
        return function(*arguments, **options) if result is None else result


_claimed = Tags[bool]()


def open_rewriting(precision: str | None, ops: tuple[str, ...] | None, assigned: bool) -> Rewriting:
    """Enter the mode for a block or a module. The backward pass of a coarse block is left as it is."""
    both_passes = assigned or is_finer_than_tf32(precision)
    mode = (_RewritingBothPasses if both_passes else Rewriting)(precision, ops, assigned)
    mode.__enter__()
    return mode


class _RewritingBothPasses(Rewriting):
    """A mode that rewrites a forward pass, whose nodes rewrite their backward pass in turn."""

    def __init__(self, precision: str | None, ops: tuple[str, ...] | None, assigned: bool) -> None:
        super().__init__(precision, ops, assigned)
        self._first, self._results = nodes.next_node_number(), list[Any]()

    def end(self) -> None:
        super().end()
        for node in _claimed.spread(self._results, range(self._first, nodes.next_node_number()), value=True):
            _hold(node, Rewriting(self.precision, self._choice.ops, self.assigned))

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: tuple = (), options: Any = None
    ) -> Any:
        result = super().__torch_dispatch__(function, types, arguments, options)
        self._results.append(result)
        return result


def _hold(node: Any, mode: Rewriting) -> None:
    """Put the mode in force while this autograd node runs."""

    def before(_: Any) -> None:
        mode.__enter__()

    node.register_prehook(before)
    node.register_hook(lambda *_: mode.end())
