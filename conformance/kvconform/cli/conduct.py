"""A run as the terminal sees it: progress, the report's files, and the summary."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvconform.cli.terminal import PlainConsole, progress_bar
from kvconform.gate.arguments import Arguments, UsageError, parse_options
from kvconform.gate.ending import no_verdict
from kvconform.gate.merging import merge
from kvconform.report.files import report_file
from kvconform.report.folder import files_of_report, write_report, write_scenarios
from kvconform.report.terminal import show
from kvconform.suite.launch import launch


def conduct(
    arguments: Arguments,
    option_pairs: Sequence[str],
    report_folder: Path | None,
    shards: Sequence[Path],
) -> int:
    if report_folder is not None:
        _protect_inputs(report_folder, arguments, shards)
        # This proves the folder writable, and no older pass is left in it if we are killed.
        write_report(no_verdict(arguments, "The run did not finish."), report_folder)
    try:
        arguments = replace(arguments, options=parse_options(option_pairs))
    except UsageError as error:
        report = no_verdict(arguments, str(error))
    else:
        report = (
            merge(shards, arguments) if shards else launch(arguments, partial(_meter, arguments))
        )
    if report_folder is not None:
        report = write_report(report, report_folder)
    elif any(case.scenario for case in report.cases):
        report_folder = Path(tempfile.mkdtemp(prefix="kvconform-failures-"))
        report = write_scenarios(report, report_folder)
    show(report, PlainConsole(), PlainConsole(stderr=True), report_folder)
    return report.exit_status


def _protect_inputs(folder: Path, arguments: Arguments, shards: Sequence[Path]) -> None:
    if (folder / "report.json").resolve() in {report_file(path).resolve() for path in shards}:
        raise OSError(f"--report={folder} would overwrite a shard. Choose another folder.")
    inputs = [Path(path).resolve() for path in (*arguments.files, *arguments.scenarios)]
    for file in set(files_of_report(folder)).intersection(folder.glob("scenarios/*")):
        if any(file.resolve().is_relative_to(path) for path in inputs):
            raise OSError(f"--report={folder} would delete {file}. Choose another folder.")


@contextmanager
def _meter(arguments: Arguments) -> Iterator[Callable[[int, int], None]]:
    with progress_bar(is_hidden=not arguments.captures) as progress:
        task = progress.add_task(arguments.impl, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
