"""`kvconform run`."""

from typing import Annotated

from typer import Option

from kvconform.cli import options
from kvconform.cli.execute import execute, list_cases
from kvconform.gate.arguments import LOAD_TIMEOUT, TIMEOUT, Arguments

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
Keyword = Annotated[
    str,
    Option("-k", metavar="EXPR", help="Only cases whose id or clauses match, as in pytest."),
]
Scenarios = Annotated[
    list[str] | None,
    Option("--scenarios", metavar="PATH", help="Also this scenario file or folder. Repeatable."),
]
Listing = Annotated[bool, Option("--list", help="Print the ids of the selected cases, and stop.")]
Covered = Annotated[
    list[str] | None,
    Option("--cov", metavar="PACKAGE", help="Show its lines that no case reached. Repeatable."),
]
Required = Annotated[
    list[str] | None,
    Option("--require", metavar="PROFILE", help="Fail its unsupported cases. Repeatable."),
]
BaselineFile = Annotated[
    str | None,
    Option("--baseline", metavar="FILE", help="Expect exactly the failures that this file lists."),
]
UpdateBaseline = Annotated[
    bool,
    Option("--update-baseline", help="Write the baseline from this run, keeping its reasons."),
]
Quick = Annotated[
    bool, Option("--quick", help="Only a short selection of the cases, for your own loop.")
]
Thorough = Annotated[
    bool,
    Option("--thorough", help="Every variant of each case, and not only every pair of values."),
]
Shard = Annotated[
    str | None,
    Option("--shard", metavar="I/N", help="Only every Nth case, for `kvconform merge` to join."),
]
Fuzz = Annotated[
    float | None,
    Option("--fuzz", metavar="SECONDS", help="Also explore at random, this long in each worker."),
]


def run(
    impl: options.OptionalImpl = None,
    impl_options: options.ImplOptions = None,
    report: options.ReportFolder = None,
    clauses: Clauses = None,
    cases: Cases = None,
    profiles: Profiles = None,
    keyword: Keyword = "",
    scenarios: Scenarios = None,
    listing: Listing = False,
    covered: Covered = None,
    required: Required = None,
    baseline: BaselineFile = None,
    update_baseline: UpdateBaseline = False,
    quick: Quick = False,
    thorough: Thorough = False,
    fuzz: Fuzz = None,
    shard: Shard = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    workers: options.Workers = None,
    no_capture: options.NoCapture = False,
    pdb: options.Pdb = False,
    exit_first: options.ExitFirst = False,
    timeout: options.Timeout = TIMEOUT,
    load_timeout: options.LoadTimeout = LOAD_TIMEOUT,
) -> None:
    """Run the suite on an implementation."""
    arguments = Arguments(
        "kvref" if impl is None else impl,
        is_impl_given=impl is not None,
        device=device,
        seed=seed,
        clauses=clauses or (),
        cases=cases or (),
        profiles=profiles or (),
        keyword=keyword,
        scenarios=scenarios or (),
        covered=covered or (),
        required=required or (),
        baseline=baseline,
        update_baseline=update_baseline,
        shard=shard,
        quick=quick,
        thorough=thorough,
        fuzz=fuzz,
        workers=workers,
        captures=not no_capture,
        pdb=pdb,
        exit_first=exit_first,
        timeout=timeout,
        load_timeout=load_timeout,
    )
    if listing:
        list_cases(arguments)
    execute(arguments, impl_options or (), report)
