"""LU factorisation with partial pivoting."""

from functools import partial

import torch
from torch import Tensor

from dotwise.ops.linalg.steps import Steps
from dotwise.ops.linalg.triangular import solve_in_place, swap_rows
from dotwise.runtime.shapes import round_up
from dotwise.split.operand import VECTOR


def factorise(steps: Steps, lu: Tensor, pivots: Tensor, info: Tensor, a: Tensor) -> None:
    """Factorise a into `lu`.

    Each panel is factorised while the columns to its right get the last one's update.
    """
    (_, rows, columns), edges = a.shape, steps.plan.edges(pivots.shape[1])
    # The last panel of a wide matrix takes enough columns more that the rest start on 16 bytes.
    edges[-1] = min(round_up(edges[-1], VECTOR), columns) if rows < columns else edges[-1]
    infos = a.new_empty((len(edges) - 1, len(a)), dtype=torch.int32)

    def factorise_panel(number: int) -> None:
        start, end = edges[number : number + 2]
        steps.factorise_lu(lu[:, start:, start:end], pivots[:, start:end], infos[number], start)

    def eliminate(start: int, end: int, block: Tensor) -> None:
        """Apply a panel's swaps and elimination to a block of columns to its right."""
        swap_rows(steps, block, pivots[:, start:end], start)
        solve_in_place(steps, lu[:, start:end, start : min(end, rows)], block[:, start:end], unit=True)
        if end < rows:
            steps.update(block[:, end:], lu[:, end:, start:end], block[:, start:end])

    def catch_up(start: int, end: int, first: int) -> None:
        """Apply a panel to the columns from `first` on, and its swaps to the columns to its left."""
        if first < columns:
            eliminate(start, end, lu[:, :, first:])
        if start:
            swap_rows(steps, lu[:, :, :start], pivots[:, start:end], start)

    steps.copy(lu, a)
    factorise_panel(0)
    for number, (start, end, next_end) in enumerate(zip(edges, edges[1:], edges[2:], strict=False), 1):
        eliminate(start, end, lu[:, :, end:next_end])
        steps.beside(partial(factorise_panel, number), partial(catch_up, start, end, next_end))
    catch_up(edges[-2], edges[-1], edges[-1])
    steps.first_failure(info, infos)
