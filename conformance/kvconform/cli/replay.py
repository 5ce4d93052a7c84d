"""`kvconform replay`."""

from typing import Annotated

from typer import Argument

from kvconform.cli import options
from kvconform.cli.execute import execute
from kvconform.gate.arguments import LOAD_TIMEOUT, TIMEOUT, Arguments


def replay(
    files: Annotated[list[str], Argument(metavar="FILE...", help="Scenarios, in JSON.")],
    impl: options.Impl = "kvref",
    impl_options: options.ImplOptions = None,
    report: options.ReportFolder = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    workers: options.Workers = None,
    no_capture: options.NoCapture = False,
    pdb: options.Pdb = False,
    exit_first: options.ExitFirst = False,
    timeout: options.Timeout = TIMEOUT,
    load_timeout: options.LoadTimeout = LOAD_TIMEOUT,
) -> None:
    """Run scenario files on an implementation."""
    arguments = Arguments(
        impl,
        device=device,
        seed=seed,
        files=files,
        workers=workers,
        captures=not no_capture,
        pdb=pdb,
        exit_first=exit_first,
        timeout=timeout,
        load_timeout=load_timeout,
    )
    execute(arguments, impl_options or (), report)
