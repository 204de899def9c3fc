"""The table that `dotwise run --report` ends with."""

from collections import defaultdict

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dotwise.hardware import toolchain
from dotwise.tools.run.ledger import OUT_OF_REACH, PYTORCH, Kind, Ledger, Tally

MOST_ROWS = 30


def failures(ledger: Ledger) -> list[Kind]:
    return [kind for kind, tally in ledger.rows.items() if any(each.share > 1 for each in tally.samples)]


def print_summary(ledger: Ledger, console: Console) -> None:
    rows = sorted(ledger.rows.items(), key=lambda row: -row[1].flops)
    total, shares = sum(tally.flops for _, tally in rows) or 1, defaultdict[str, float](float)
    for kind, tally in rows:
        shares[kind.route if kind.route in (PYTORCH, OUT_OF_REACH) else "routed"] += tally.flops
    lines = [
        f"Of the FLOPs, {shares['routed'] / total:.0%} were routed, {shares[PYTORCH] / total:.0%} left to "
        f"PyTorch and {shares[OUT_OF_REACH] / total:.0%} out of reach."
        if rows
        else "The program multiplied no matrices."
    ]
    if rows:
        console.print(_table(rows[:MOST_ROWS], total, ledger.check))
    if rest := rows[MOST_ROWS:]:
        lines.insert(
            0, f"{len(rest)} more rows hold {sum(t.flops for _, t in rest) / total:.1%} of the FLOPs."
        )
    if not shares["routed"] and (obstacle := _obstacle()):
        lines.append(f"Nothing could be made faster: {obstacle}.")
    if ledger.check:
        lines.append(_verdict(ledger))
    console.print(Text("\n".join(lines)), soft_wrap=True)


def _table(rows: list[tuple[Kind, Tally]], total: float, checked: bool) -> Table:
    table = Table(title="dotwise", title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("M x N x K", overflow="fold")
    for heading in ("calls", "FLOPs", "route", *(("error", "PyTorch's", "of bound") if checked else ())):
        table.add_column(heading, justify="left" if heading == "route" else "right", no_wrap=True)
    table.add_column("why", overflow="fold")
    for kind, tally in rows:
        errors = [""] * 3 * checked
        if tally.samples:
            ours, theirs, share = map(max, zip(*tally.samples, strict=True))
            errors = [f"{ours:.1e}", f"{theirs:.1e}", f"{share:.1%}"]
        table.add_row(
            kind.shape, str(tally.calls), f"{tally.flops / total:.1%}", kind.route, *errors, Text(kind.why)
        )
    return table


def _obstacle() -> str | None:
    return toolchain.triton_shortfall() if torch.cuda.is_available() else "PyTorch finds no CUDA or ROCm GPU"


def _any_routed(ledger: Ledger) -> bool:
    return any(kind.route not in (PYTORCH, OUT_OF_REACH) for kind in ledger.rows)


def _verdict(ledger: Ledger) -> str:
    count = sum(len(tally.samples) for tally in ledger.rows.values())
    if failed := failures(ledger):
        return f"FAILED: outside the error bound at {', '.join(kind.shape for kind in failed)}."
    if not count:
        return (
            "No routed call had a finite result to check."
            if _any_routed(ledger)
            else "No call was routed, so none was checked."
        )
    return f"Checked against float64: {count} of the routed calls, all within the bound. Errors are normwise."
