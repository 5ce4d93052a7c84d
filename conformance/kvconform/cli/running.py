"""A run as the terminal sees it: progress, the report's files, and the summary."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvconform.cli.terminal import progress_bar
from kvconform.gate.arguments import Arguments, UsageError, parse_options
from kvconform.gate.merging import merge
from kvconform.gate.publishing import claim_folder, publish
from kvconform.gate.runs import no_verdict
from kvconform.loading import without_secrets
from kvconform.report.console import PlainConsole
from kvconform.report.terminal import show
from kvconform.suite.front import run


def run_and_report(
    arguments: Arguments,
    option_pairs: Sequence[str],
    report_folder: Path | None,
    shards: Sequence[Path],
) -> int:
    if report_folder is not None:
        claim_folder(report_folder, arguments, shards)
    try:
        arguments = replace(arguments, options=parse_options(option_pairs))
    except UsageError as error:
        report = no_verdict(arguments, str(error))
    else:
        report = merge(shards, arguments) if shards else run(arguments, partial(_meter, arguments))
    report, folder = publish(report, report_folder)
    console = PlainConsole()
    if report_folder is not None:
        console.print(f"Wrote the report to {report_folder / 'index.html'}.", soft_wrap=True)
    show(report, console, PlainConsole(stderr=True), folder)
    return report.exit_status


@contextmanager
def _meter(arguments: Arguments) -> Iterator[Callable[[int, int], None]]:
    with progress_bar(is_hidden=not arguments.captures) as progress:
        task = progress.add_task(without_secrets(arguments.impl), total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
