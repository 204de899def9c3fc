"""The product for skinny shapes, which splits the large operand, A, in registers as it reads it."""

import triton
import triton.language as tl

from dotwise.ops.gemm.kernels.guard import review
from dotwise.split.addressing import (
    Extent,
    Output,
    View,
    Workspace,
    describe_product,
    find_tile,
    load_block,
    open_panel,
    open_window,
    shelf_row,
    store_tile,
)
from dotwise.split.pieces import add_corrections, fetch, multiply, unscale
from dotwise.split.running import Survey, close_survey, cut_below, rank
from dotwise.split.statistics import FIELDS, any_unusual, load_notes, store_notes

SEARCH_DEPTH = tl.constexpr(32)


@triton.jit
def start_survey(ROWS: tl.constexpr, DEPTH: tl.constexpr, ACROSS: tl.constexpr) -> Survey:
    """Only the largest value is needed on the way. The others stay in lanes, one to a thread."""
    zeros = tl.zeros((ROWS, 8 if ACROSS else DEPTH // 4), tl.float32)
    return Survey(tl.zeros((ROWS,), tl.float32), rank(zeros), zeros)


@triton.jit
def split_block(x: tl.tensor, before: Survey, SCHEME: tl.constexpr, ACROSS: tl.constexpr) -> tl.tuple:
    """A block's pieces, the survey with it, and the factor that brings earlier sums to its scale."""
    # A thread loads four neighbours along K, or across rows every eighth value of K.
    OWN: tl.constexpr = 1 if ACROSS else 2
    lanes = tl.reshape(x, (x.shape[0], x.shape[1] // (8 if ACROSS else 4), 8 if ACROSS else 4))
    least = tl.minimum(before.least, tl.min(rank(lanes), OWN))
    total = before.total + tl.sum(tl.abs(lanes), OWN)
    top = tl.maximum(before.top, tl.max(tl.abs(x), 1))
    pieces, drop = cut_below(x, top, before.top, SCHEME)
    return pieces, Survey(top, least, total), drop


@triton.jit(launch_metadata=describe_product)
def dotwise_streamed(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    pieces: tl.tensor,
    notes: tl.tensor,
    a_view: View,
    b_view: View,
    shelves: tl.tuple,
    extent: Extent,
    space: Workspace,
    out: Output,
    SCHEME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> None:
    matrix, row, column = find_tile(tl.program_id(0), out, ROWS, COLUMNS)
    a_home = shelf_row(shelves[0], extent, matrix, row)
    b_home = shelf_row(shelves[1], extent, matrix, column)
    a_panel = open_panel(a, a_view, extent, matrix, row)
    b_panel = open_panel(b, b_view, extent, matrix, column)

    survey = start_survey(ROWS, DEPTH, a_view.across)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, a_panel.depth, DEPTH):
        x, survey, drop = split_block(load_block(a_panel, k, ROWS, DEPTH), survey, SCHEME, a_view.across)
        y = fetch(pieces, space, b_home, k, SCHEME, COLUMNS, DEPTH, DESCRIPTORS)
        # No registers are left for a second accumulator, so the main product starts from the corrections.
        block = add_corrections(x, y, tl.zeros_like(total), SCHEME) * (1 / SCHEME.lift)
        total = tl.fma(total, drop[:, None], multiply(x[0], y[0], block, SCHEME))

    a_notes, b_notes = notes + a_home * FIELDS, notes + b_home * FIELDS
    a_noted = close_survey(
        Survey(survey.top, tl.min(survey.least, 1), tl.sum(survey.total, 1)), a_panel.depth, SCHEME
    )
    b_noted = load_notes(b_notes, b_panel, tl.arange(0, COLUMNS))
    window = open_window(c, (bias, alpha, beta), out, matrix, row, column)
    store_tile(window, out, unscale(total, a_noted.shift[:, None], b_noted.shift[None, :]), True)
    if any_unusual(a_noted) | any_unusual(b_noted):
        # Programs that share rows store the same notes.
        store_notes(a_notes, a_panel, a_noted, SEARCH_DEPTH)
        review(window, out, a_panel, b_panel, a_notes, b_notes, SCHEME, ROWS, COLUMNS)
