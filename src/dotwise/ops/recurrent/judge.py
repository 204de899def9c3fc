"""Hold a recurrent layer's results against float64.

A recurrence can magnify an error without limit, so no bound holds for its results. They are compared with the
error that the same steps make in float32 instead. `U` is float32's unit roundoff.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from dotwise.numerics.bounds import U
from dotwise.numerics.judge import Errors, Relative, normwise

MOST_OVER_FLOAT32 = 16
"""Two runs in float32 err within a few times of each other, and a lost product makes it hundreds of times."""

Results = Sequence[Tensor | None]


@dataclass(frozen=True)
class BesideFloat32:
    """A judge whose bound is a multiple of float32's normwise error, for each result by itself."""

    exact: Results
    """The results of the layer's steps in float64."""
    usual: Results
    """The results of the same steps in float32."""

    def errors(self, result: Results, relative: Relative) -> Errors | None:
        """Return the worst result's errors, where `relative` is the allowed multiple of float32's error.

        A result is skipped if float32 itself overflows in it. With no result left, this returns None.
        """
        assert not isinstance(relative, tuple)
        found, shares = [], []
        for ours, exact, usual in zip(result, self.exact, self.usual, strict=False):
            if ours is not None and exact is not None and usual is not None and usual.isfinite().all():
                found.append(normwise([ours.reshape(exact.shape)], [exact]))
                shares.append(found[-1] / max(normwise([usual], [exact]), 2 * U))
        return Errors(max(found), max(shares) / (relative or 1)) if found else None
