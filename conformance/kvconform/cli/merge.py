"""`kvconform merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from kvconform.cli import options
from kvconform.cli.execute import execute
from kvconform.cli.run import BaselineFile, Required, UpdateBaseline
from kvconform.gate.arguments import Arguments


def merge(
    shards: Annotated[
        list[Path], Argument(metavar="SHARD...", help="Each shard's report folder or report.json.")
    ],
    report: options.ReportFolder = None,
    required: Required = None,
    baseline: BaselineFile = None,
    update_baseline: UpdateBaseline = False,
) -> None:
    """Join the reports of `run --shard`, and give the verdict of the whole run."""
    gate = Arguments(
        "the shards", required=required or (), baseline=baseline, update_baseline=update_baseline
    )
    execute(gate, (), report, shards)
