"""The progress bars that the commands share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvconform.report.console import PlainConsole

T = TypeVar("T")


def progress_bar(*, auto_refresh: bool = True, is_hidden: bool = False) -> Progress:
    """Return a progress bar on standard error. It shows only if that is a terminal."""
    console = PlainConsole(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        auto_refresh=auto_refresh,
        refresh_per_second=4,
        disable=is_hidden or not console.file.isatty(),
    )


def tracked(label: str, items: Iterable[T], total: int | None) -> Iterator[T]:
    with progress_bar() as progress:
        yield from progress.track(items, total, description=label)


@contextmanager
def tracked_passes(
    label: str, items: Sequence[T], expected: int = 1
) -> Iterator[Callable[[], Iterator[T]]]:
    """One bar for several passes over `items`. A pass beyond the expected ones starts it anew."""
    with progress_bar() as progress:
        task = progress.add_task(label, total=expected * len(items))
        begun = count()

        def one_pass() -> Iterator[T]:
            if next(begun) >= expected:
                progress.update(task, total=len(items), completed=0)
            for item in items:
                yield item
                progress.advance(task)

        yield one_pass
