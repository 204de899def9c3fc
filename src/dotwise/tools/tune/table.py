"""The table that `tune` prints.

`Picks` gives modules the number of their choice, from 0 for the finest.
"""

import warnings
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from dotwise.tools.text import count, one_safe_line
from dotwise.tools.tune.search import Picks, Search


def progress_bar() -> Progress:
    columns = "dotwise.tune", BarColumn(), MofNCompleteColumn(), "runs", TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False)


def show(table: Table, words: str) -> None:
    """Print the results in the output's encoding. A failure to print must not lose a long search."""
    console = Console()
    try:
        with console.capture() as capture:
            console.print(table, Text(words))
        print(capture.get().encode(console.encoding, "backslashreplace").decode(console.encoding), end="")
    except (OSError, ValueError) as error:
        warnings.warn(f"dotwise.tune cannot print its table: {error}", RuntimeWarning, stacklevel=4)


def modules_table(
    seconds: Mapping[str, Sequence[float]],
    choices: Sequence[str],
    search: Search,
    picks: Picks,
) -> Table:
    """Return a row for each module: its share of the time, its effect on the results, and its precision."""
    effects = {name: "~" * (len(x.names) > 1) + f"{x.effect:.1e}" for x in search.groups for name in x.names}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("module", overflow="fold")
    for heading in ("time", "effect", "precision"):
        table.add_column(heading, justify="left" if heading == "precision" else "right")
    whole = search.time({}) or 1
    for name, times in seconds.items():
        choice = choices[picks.get(name, 0)]
        table.add_row(
            Text(one_safe_line(name) or "(the model itself)"),
            f"{times[0] / whole:.1%}",
            effects.get(name, ""),
            choice,
        )
    return table


def closing_sentences(
    search: Search, picks: Picks, choices: Sequence[str], tolerance: float, runs: int
) -> str:
    """Return the two sentences under the table, which explain its columns and sum the search up."""
    lines = [
        f"Time is a share of the products' estimated time at {choices[0]!r}. The effect is how far the "
        "results move with that module alone at the coarsest choice."
        + " ~ marks the mean of a group."
        * any(len(each.names) > 1 for each in search.groups),
        f"In {count(runs, 'run')}: a distance of {search.distance(picks):.1e} from {choices[0]!r}, within "
        f"{tolerance:g}, for {search.time(picks) / (search.time({}) or 1):.0%} of its time in products.",
    ]
    return "\n".join(lines)
