"""Where the split puts each pixel, so that every tap of a filter is one matrix moved by a number of rows.

A row of pieces holds some channels of one pixel. The pixels of all images follow each other, with zeros for
the padding between. One line's left padding is also the right padding of the line before. A stride of s deals
the pixels of an axis out to s **phases**, each with such a grid of **cells**.

A tap is one position of the filter. dgrad is the input's gradient, and wgrad the weight's.

`larger` and `smaller` are `max` and `min` for sizes that may be symbolic.
"""

from math import gcd, prod
from typing import NamedTuple

from dotwise.ops.conv.problem import Axis, Images, Pass, Problem
from dotwise.runtime.shapes import contiguous_strides, round_up
from dotwise.runtime.symbolic import larger, smaller

CELL_UNIT = 64
"""Wgrad sums over whole blocks of cells, which have at most this many."""


class Line(NamedTuple):
    """Along one axis, place p lies in cell p // phases, and holds pixel p * step - lead."""

    cells: int
    phases: int = 1
    step: int = 1
    lead: int = 0


class Grid(NamedTuple):
    """The cells and phases of one operand."""

    lines: tuple[Line, ...]
    cells: int
    """The cells in each phase, over all images, including the zeros that the last taps reach."""

    @property
    def phases(self) -> int:
        return prod(each.phases for each in self.lines)

    @property
    def places(self) -> int:
        """The number of places that the split visits, in the pixels' order, to fill every cell."""
        rest, last, span = self.cells - 1, 0, 1
        for line in reversed(self.lines):
            rest, cell = divmod(rest, line.cells)
            last += ((cell + 1) * line.phases - 1) * span
            span *= line.cells * line.phases
        return last + rest * span + 1


class Reach(NamedTuple):
    """How the taps of one axis move over the first operand."""

    line: Line
    used: int
    """The number of leading cells at which a window starts."""
    farthest: int
    """The distance from a window's start to its last tap, in cells."""
    period: int
    """In dgrad, taps that lie so far apart go to the same pixels."""


class Grids(NamedTuple):
    """The grids of a pass's two operands, and how the taps move over the first."""

    first: Grid
    second: Grid
    reaches: tuple[Reach, ...]
    windows: int
    """The number of cells up to the last at which a window starts."""
    spreads: tuple[int, ...]
    """For each axis, how many pixels of the result a cell makes. Each of those pixels has taps of its own."""
    taps: int
    """The most taps that one such pixel has."""


def find_grids(problem: Problem) -> Grids:
    """Lay out both operands of a pass, with as few cells of padding as will do."""
    (first, second, _), is_dgrad = problem.images, problem.kind is Pass.DGRAD
    reaches = tuple(map(_dgrad_reach if is_dgrad else _fprop_reach, problem.axes))
    lines = tuple(each.line for each in reaches)
    image, *strides = contiguous_strides((first.number, *(each.cells for each in lines)))
    windows = (first.number - 1) * image + 1
    windows += sum((each.used - 1) * stride for each, stride in zip(reaches, strides, strict=True))
    if problem.kind is Pass.WGRAD:
        windows = round_up(windows, CELL_UNIT)
        other = Grid(tuple(Line(each.cells) for each in lines), windows)
    else:
        other = _of_filters(second)
    beyond = sum(each.farthest * stride for each, stride in zip(reaches, strides, strict=True))
    spreads = tuple(axis.stride if is_dgrad else 1 for axis in problem.axes)
    taps = prod(-(-axis.taps // each.period) for axis, each in zip(problem.axes, reaches, strict=True))
    return Grids(Grid(lines, windows + beyond), other, reaches, windows, spreads, taps)


def _of_filters(filters: Images) -> Grid:
    """Return the grid of the filters, in which each tap is a phase and each filter a cell."""
    return Grid(tuple(Line(1, taps) for taps in filters.sizes), filters.number)


def _fprop_reach(axis: Axis) -> Reach:
    """Lay an axis out for the forward pass or the weight's gradient, in which taps read the input."""
    # Pixels that no tap meets are left out.
    step = gcd(axis.stride, axis.dilation) if axis.taps > 1 else axis.stride
    line = Line(0, axis.stride // step, step, axis.padding)
    return _reach(line, axis.input, axis.output, (axis.taps - 1) * axis.dilation // step, 1)


def _dgrad_reach(axis: Axis) -> Reach:
    """Lay an axis out for dgrad.

    Input pixel j * stride + r gets output pixel j - e // stride, from each tap whose offset e leaves r.
    """
    first, last = ((tap * axis.dilation - axis.padding) // axis.stride for tap in (0, axis.taps - 1))
    period = axis.stride // gcd(axis.stride, axis.dilation)
    return _reach(Line(0, lead=last), axis.output, -(-axis.input // axis.stride), last - first, period)


def _reach(line: Line, pixels: int, used: int, span: int, period: int) -> Reach:
    """Give a line the fewest cells for which a tap that runs past its end meets zeros, as it should."""
    needed = (used - 1) * line.phases + span + 1
    filled, blank = -(-(pixels + line.lead) // line.step), larger(-(-line.lead // line.step), 0)
    places = smaller(needed, larger(filled, needed - blank))
    return Reach(
        line._replace(cells=larger(used, -(-places // line.phases))), used, span // line.phases, period
    )
