"""`kvconform run`."""

from typing import Annotated

from typer import Exit, Option

from kvconform.cli import options
from kvconform.cli.execute import execute
from kvconform.launcher.order import LOAD_TIMEOUT, TIMEOUT, Order

__all__ = ["run"]

Clauses = Annotated[
    list[str] | None,
    Option("--clause", metavar="ID", help="Only cases that cite this clause. Repeatable."),
]
Cases = Annotated[
    list[str] | None,
    Option(
        "--case",
        metavar="ID",
        help="Only this case; without the brackets, all its variants. Repeatable.",
    ),
]
Profiles = Annotated[
    list[str] | None,
    Option("--profile", metavar="NAME", help="Only cases of this profile. Repeatable."),
]


def run(
    impl: options.Impl = "kvref",
    impl_options: options.ImplOptions = None,
    report: options.ReportFolder = None,
    clauses: Clauses = None,
    cases: Cases = None,
    profiles: Profiles = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    workers: options.Workers = 1,
    exit_first: options.ExitFirst = False,
    timeout: options.Timeout = TIMEOUT,
    load_timeout: options.LoadTimeout = LOAD_TIMEOUT,
) -> None:
    """Run the suite on an implementation."""
    order = Order(
        impl,
        device=device,
        seed=seed,
        clauses=clauses or (),
        cases=cases or (),
        profiles=profiles or (),
        workers=workers,
        exit_first=exit_first,
        timeout=timeout,
        load_timeout=load_timeout,
    )
    raise Exit(execute(order, impl_options or (), report))
