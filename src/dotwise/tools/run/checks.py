"""Hold a routed call against float64, beside PyTorch's kernel.

A tally holds the counts, times and errors of some calls. A result's share is its worst element's error over
the bound. A judge holds a result's exact values in float64, and the magnitudes that its error bound
multiplies. A watcher is shown each call that the drop-in sees. `call_or_none` runs a step so that its failure
cannot stop the program, and `on_our_own` so that no hook sees it.

A `Counted` describes for the report a call that dotwise never takes. An `Original` is PyTorch's kernel, ready
to run on a call's arguments. `Places` finds the module, pass and line that made a call. `U` is float32's unit
roundoff.
"""

from collections.abc import Callable
from math import sqrt
from typing import Any

from dotwise.numerics.bounds import U
from dotwise.numerics.judge import Errors, Judge, Judging, Relative
from dotwise.numerics.schemes import is_float32
from dotwise.ops.base import Call, Counted, Operator, Route, follow_route
from dotwise.ops.names import OTHER_OPERATORS
from dotwise.override.hooks import Original, on_our_own
from dotwise.tools.run.aside import call_or_none
from dotwise.tools.run.ledger import Tally
from dotwise.tools.run.places import Place, Places

MOST_OVER_USUAL = 16
"""A split's error is under float32's usual one, and a lost product makes it a hundred times that or more."""
LEAST_USUAL = 8 * U
"""Two pieces may lose this much of a product that float32 gets exactly."""


def is_sampled(number: int) -> bool:
    """Return whether to sample a row's call of this number: the first, and ever more rarely later ones."""
    return number.bit_count() == 1


class Check:
    """The check of one call. It is made before the call, which may overwrite its own arguments."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._reference = call_or_none(self._prepare)

    def tally(self, route: Route, result: Any) -> Tally:
        """Return the call's errors, or count it as unchecked if the check itself has failed."""
        found = self._reference and call_or_none(self._compare, route, result, *self._reference)
        return found or Tally(unchecked=1)

    def _prepare(self) -> tuple[Judging, Errors | None]:
        judge = self._call.judge(quick=True)
        return judge, judge.errors(self._call.run_pytorch(), relative=0)

    def _compare(self, route: Route, result: Any, judge: Judging, theirs: Errors | None) -> Tally:
        """Hold a result to its bound and to its usual error, and return the tally of that."""
        bound = self._call.bound(route) or 0
        if not ((ours := judge.errors(result, bound)) and theirs):
            return Tally()
        # The bound of a long sum is for its worst case, and would let TF32's error pass.
        excess = ours.normwise / self._most_normwise(route, bound, judge, theirs)
        share = max(ours.share, excess if excess > 1 else 0)
        return Tally(checked=1, error=ours.normwise, their_error=theirs.normwise, share=share)

    def _most_normwise(self, route: Route, bound: Relative, judge: Judging, theirs: Errors) -> float:
        """Return the largest normwise error that passes, or Inf where only the bound applies.

        A call's baseline tells where its usual error comes from: PyTorch's result, or a model of the
        roundings.
        """
        scheme, baseline = route.scheme, self._call.error_baseline(route)
        if not (baseline and scheme and scheme.pieces and is_float32(scheme.name)):
            return float("inf")
        usual = theirs.normwise
        if baseline == "model" and isinstance(judge, Judge):
            # Roundings of mixed signs add up as the root of their number, and the bound counts them all.
            # Where terms cancel, the error grows by the ratio of their magnitudes to the result.
            roundings = (max(bound) if isinstance(bound, tuple) else bound) / U
            usual = U * max(sqrt(roundings), judge.cancellation())
        return MOST_OVER_USUAL * max(usual, LEAST_USUAL)


class Checker:
    """A prediction's watcher. It checks the calls that are really routed, as a scheme's are on a CPU."""

    others = Operator(OTHER_OPERATORS)

    def __init__(self) -> None:
        self.sample: Tally | None = None
        self._calls, self._due = dict[tuple[str, Place], int](), False

    def expect(self, places: Places, call: Call) -> None:
        """Count a call that is about to run, and decide whether it is sampled."""
        row = call.label, places.find()
        number = self._calls[row] = self._calls.get(row, 0) + 1
        self.sample, self._due = None, is_sampled(number)

    def take_sample(self) -> Tally | None:
        """Return the tally of the last call's check, if it had one, and forget it."""
        sample, self.sample = self.sample, None
        return sample

    def left(self, call: Call, reason: str, pytorch_kernel: Original) -> Any:
        return pytorch_kernel()

    def counted(self, count: Callable[[Any], Counted], pytorch_kernel: Original) -> Any:
        return pytorch_kernel()

    def routed(self, call: Call, route: Route, pytorch_kernel: Original) -> Any:
        check, self._due = Check(call) if self._due and route.scheme else None, False
        route, result = on_our_own(follow_route, route, call.run)
        if result is None:
            return pytorch_kernel()
        if check:
            self.sample = check.tally(route, result)
        return on_our_own(call.finish, result)
