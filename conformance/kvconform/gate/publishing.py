"""Puts a run's report in its folder, from the start of the run to its end."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from kvconform.gate.arguments import Arguments
from kvconform.gate.runs import no_verdict
from kvconform.report.files import report_file
from kvconform.report.folder import files_of_report, write_report, write_scenarios
from kvconform.report.model import Report


def claim_folder(folder: Path, arguments: Arguments, shards: Sequence[Path] = ()) -> None:
    """Proves the folder writable, and leaves no older pass in it for a run that is killed.

    Raises `OSError`, also if the report would replace one of the run's own inputs.
    """
    if (folder / "report.json").resolve() in {report_file(path).resolve() for path in shards}:
        raise OSError(f"--report={folder} would overwrite a shard. Choose another folder.")
    inputs = [Path(path).resolve() for path in (*arguments.files, *arguments.scenarios)]
    for file in set(files_of_report(folder)).intersection(folder.glob("scenarios/*")):
        if any(file.resolve().is_relative_to(path) for path in inputs):
            raise OSError(f"--report={folder} would delete {file}. Choose another folder.")
    write_report(no_verdict(arguments, "The run did not finish."), folder)


def publish(report: Report, folder: Path | None) -> tuple[Report, Path | None]:
    """Returns the report with the names of its scenario files, and the folder that has those."""
    if folder is not None:
        return write_report(report, folder), folder
    if any(case.scenario for case in report.cases):
        folder = Path(tempfile.mkdtemp(prefix="kvconform-failures-"))
        return write_scenarios(report, folder), folder
    return report, None
