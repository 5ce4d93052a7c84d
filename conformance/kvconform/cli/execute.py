"""How `run`, `replay` and `merge` end."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from typer import Exit

from kvconform.cli.guard import guard
from kvconform.launcher.arguments import Arguments


def execute(
    arguments: Arguments,
    option_pairs: Sequence[str],
    report_folder: Path | None,
    shards: Sequence[Path] = (),
) -> NoReturn:
    """Carry out a run, or merge its shards. Show the report, and exit with its status."""
    with guard():
        from kvconform.cli.conduct import conduct

        status = conduct(arguments, option_pairs, report_folder, shards)
    raise Exit(status)
