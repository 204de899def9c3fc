"""Enter in the ledger the coarse dots of the Triton kernels that a program launches.

A dot is coarse if it is less accurate than float32, and bare if it is a plain `tl.dot` and not a `tl_dot`. To
raise a kernel is to give its TF32 dots float32's accuracy. A `Record` is one dot of a kernel, whose `runs_as`
is the precision that it gets. The `imitation` is the GPU that Triton's interpreter stands in for.

The ledger has a row for each kind of call, with a `Tally` of its counts, times and errors. `Places` finds the
module, pass and line that made a call. `call_or_none` runs a step so that its failure cannot stop the
program.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from weakref import WeakSet

from dotwise.hardware import toolchain
from dotwise.ops.names import BARE_DOT, FLEX_ATTENTION, TL_DOT
from dotwise.override import kernels
from dotwise.runtime.imports import patching_once_imported
from dotwise.tools.inspection.records import Record
from dotwise.tools.run.aside import call_or_none
from dotwise.tools.run.ledger import BLIND_SPOT, DOTS_UNREAD, TRITON_KERNEL, Ledger, Tally
from dotwise.tools.run.places import PACKAGE_FOLDER, UNKNOWN_PLACE, Places

COARSE = ("tf32", "tf32rn", "bf16", "bf16x3")


def once_triton_is_imported(start: Callable[[ExitStack], None]) -> AbstractContextManager[None]:
    """Call `start` once a usable Triton is imported, and undo its patches when the block ends."""
    return patching_once_imported("triton", lambda x: None if toolchain.triton_shortfall() else start(x))


class Dots:
    """A watcher of Triton's launches, which enters each kernel's coarse dots once."""

    def __init__(self, ledger: Ledger, places: Places, target: str | None) -> None:
        self._ledger, self._places, self._target = ledger, places, target
        self._seen = WeakSet[Any]()

    def watch(self, patches: ExitStack) -> None:
        """Follow the launches of compiled kernels, and of those that are interpreted as on a GPU."""
        kernels.install()
        from dotwise.override.kernels import launches

        launches.observers.append(self.launched)
        patches.callback(launches.observers.remove, self.launched)
        if toolchain.imitation.named:
            from dotwise.tools.inspection.interpreted import recording

            patches.enter_context(recording(self.interpreted))

    def launched(self, kernel: Any) -> None:
        if kernel not in self._seen:
            self._seen.add(kernel)
            self.compiled(kernel)

    def compiled(self, kernel: Any, is_raised: bool = False) -> None:
        """Enter a compiled kernel's coarse dots. If it `is_raised`, its bare ones are coarse no more."""
        from dotwise.tools.inspection.compiled import records_of

        function = getattr(kernel.src, "fn", None)
        if function is None or function.is_gluon():
            # The front end cannot read it, and it is only shown here if it has a TF32 instruction.
            return self._enter(kernel.name, "tf32", BARE_DOT, None)
        if (records := call_or_none(records_of, kernel)) is None:
            return self.unread()
        kept = (each for each in records if not (is_raised and each.call == BARE_DOT))
        self._enter_coarse(kept, kernels.FLEX_ATTENTION_MARK in function.src)

    def unread(self) -> None:
        """Enter that a kernel's dots could not be read, so that an audit does not pass."""
        self._ledger.add(UNKNOWN_PLACE.kind("", BLIND_SPOT, DOTS_UNREAD, self._target), Tally())

    def interpreted(self, record: Record) -> None:
        self._enter_coarse([record], is_flex=False)

    def _enter_coarse(self, records: Iterable[Record], is_flex: bool) -> None:
        for each in records:
            if each.runs_as in COARSE and not each.path.startswith(PACKAGE_FOLDER):
                culprit = FLEX_ATTENTION if is_flex else TL_DOT if each.call == TL_DOT else BARE_DOT
                # Inductor's files lie in its cache, so the program's own line says more.
                source = None if "torchinductor" in each.path else f"{each.path}:{each.line}"
                self._enter(each.kernel or each.function, each.runs_as, culprit, source)

    def _enter(self, kernel: str, precision: str, culprit: str, source: str | None) -> None:
        place = call_or_none(self._places.find) or UNKNOWN_PLACE
        place = place._replace(source=source or place.source)
        self._ledger.add(place.kind(kernel, TRITON_KERNEL, precision, self._target, coarse=culprit), Tally())
