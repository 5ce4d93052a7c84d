"""`kvconform compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from kvconform.cli.guard import guard, refuse


def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="A report folder, or its report.json.")],
    new: Annotated[Path, Argument(metavar="NEW", help="A later one.")],
) -> None:
    """Show the cases whose outcome has changed. Exit with 1 if one has got worse."""
    with guard():
        from kvconform.report.comparison import WORSE, changes, describe
        from kvconform.report.files import ReportError, read_report

        try:
            before, after = read_report(old), read_report(new)
        except ReportError as error:
            refuse(error)
        found = changes(before, after)
        print(describe(before, after, found))
        if WORSE in found:
            raise Exit(1)
        if after.verdict == "broken" or not after.complete:
            refuse(f"the new run did not finish: {after.reason}")
