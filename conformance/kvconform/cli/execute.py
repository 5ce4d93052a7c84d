"""How `run`, `replay` and `merge` end."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from typer import Exit

from kvconform.cli.guard import drop_unwritable_output, guard, refuse
from kvconform.gate.arguments import Arguments, UsageError


def execute(
    arguments: Arguments,
    option_pairs: Sequence[str],
    report_folder: Path | None,
    shards: Sequence[Path] = (),
) -> NoReturn:
    """Carry out a run, or merge its shards. Show the report, and exit with its status."""
    with guard():
        from kvconform.cli.running import run_and_report

        status = run_and_report(arguments, option_pairs, report_folder, shards)
    raise Exit(status)


def list_cases(arguments: Arguments) -> NoReturn:
    with guard():
        from kvconform.gate.baseline import BaselineError
        from kvconform.gate.ownership import baseline_for
        from kvconform.gate.selection import select

        try:
            arguments.check()
            print(*select(arguments, baseline_for(arguments)).cases, sep="\n")
        except (UsageError, BaselineError) as error:
            refuse(error)
        except BrokenPipeError:  # As under `| head`.
            drop_unwritable_output()
    raise Exit
