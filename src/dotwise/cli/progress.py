"""The progress bar of the commands that measure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[..., None]]:
    """Show a bar on a terminal, and yield a function of the current task and the `steps` just taken."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    errors = Console(stderr=True)
    # It is redrawn between measurements only: a drawing thread would disturb the clock.
    with Progress(
        *columns, console=errors, transient=True, auto_refresh=False, disable=not errors.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda doing, steps: bar.update(task, description=doing, advance=steps, refresh=True)
