"""Values that a forward pass leaves on autograd's nodes, for its backward pass to find in any thread.

`AFTER_A_VIEW` is the number of nodes that autograd makes after an in-place operator on a view.
"""

from threading import get_ident
from typing import Any, Generic, TypeVar

from torch import Tensor

from dotwise.runtime.compat import nodes, storage

_Value = TypeVar("_Value")


class Tags(Generic[_Value]):
    """A value for each autograd node. A node keeps the first value that it is given."""

    def __init__(self) -> None:
        self._noted: dict[int, tuple[Any, range, _Value]] = {}

    def of(self, node: Any) -> _Value | None:
        self.settle(in_every_thread=True)
        return node.metadata.get(self)

    def spread(self, results: Any, numbers: range, value: _Value) -> list[Any]:
        """Tag the nodes with these sequence numbers that lead to the results, and return those that were
        tagged."""
        if not numbers:
            return []
        leaves = (results,) if isinstance(results, Tensor) else storage.leaves(results)
        waiting = [node for x in leaves if isinstance(x, Tensor) for node in nodes.nodes_behind(x)]
        seen, tagged = set(), []
        while waiting:
            node = waiting.pop()
            if node is None or node in seen or (number := nodes.number_of(node)) < numbers.start:
                continue
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            if number in numbers and self not in node.metadata:
                node.metadata[self] = value
                tagged.append(node)
        return tagged

    def note(self, result: Any, value: _Value) -> None:
        """Remember to tag a kernel's result, which gets its node only once the kernel has returned."""
        self.settle()
        now = nodes.next_node_number()
        self._noted[get_ident()] = result, range(now - 1, now + nodes.AFTER_A_VIEW), value

    def settle(self, in_every_thread: bool = False) -> None:
        """Tag what has been noted, and let go of it."""
        if not self._noted:
            return
        for thread in list(self._noted) if in_every_thread else [get_ident()]:
            if noted := self._noted.pop(thread, None):
                self.spread(*noted)
