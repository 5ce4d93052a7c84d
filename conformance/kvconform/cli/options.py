"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

_IMPL_HELP = "What to test: module:attribute, an entry point, a package, a built-in or a URL."
Impl = Annotated[str, Option("--impl", metavar="NAME", help=_IMPL_HELP)]
OptionalImpl = Annotated[
    str | None, Option("--impl", metavar="NAME", help=f"{_IMPL_HELP} By default kvref.")
]
Impls = Annotated[
    list[str] | None,
    Option(
        "--impl",
        metavar="NAME",
        help="Repeatable. By default kvref. NAME,KEY=VALUE passes an option to that adapter.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
ImplOptions = Annotated[
    list[str] | None,
    Option("--impl-option", metavar="KEY=VALUE", help="Passed to the adapter. Repeatable."),
]
ReportFolder = Annotated[
    Path | None,
    Option(
        "--report",
        metavar="DIR",
        help="Write report.json, JUnit XML, a summary, a badge and a page in DIR.",
    ),
]
Seed = Annotated[int, Option("--seed", metavar="N", help="Seeds the tokens that cases use.")]
Device = Annotated[
    str | None, Option("--device", metavar="D", help="Passed to the adapter, such as cpu or cuda.")
]
Workers = Annotated[
    int | None,
    Option(
        "-n",
        "--workers",
        metavar="N",
        help="Run in N processes: by default one for each core. With 0, in this one.",
    ),
]
NoCapture = Annotated[bool, Option("-s", help="Show what the adapter prints, as it does so.")]
Pdb = Annotated[
    bool,
    Option("--pdb", help="At each failure, debug the call that broke the clause. Implies -n 0."),
]
ExitFirst = Annotated[bool, Option("-x", "--exit-first", help="Stop at the first failure.")]
Timeout = Annotated[
    float, Option("--timeout", metavar="SECONDS", help="Fail a case that takes longer.")
]
LoadTimeout = Annotated[
    float,
    Option("--load-timeout", metavar="SECONDS", help="The limit for importing the adapter."),
]
HashBlock = Annotated[
    int | None,
    Option(
        "--hash-block",
        metavar="TOKENS",
        min=1,
        help="The tokens that one of hash_ids stands for. By default the format's own.",
    ),
]
ContextMode = Annotated[
    str | None,
    Option(
        "--context-mode",
        metavar="MODE",
        help="As in AIPerf. By default a row extends the prompt of its session_id. "
        "With message_array_with_responses it is a whole prompt.",
    ),
]
SubagentTimes = Annotated[
    str | None,
    Option(
        "--subagent-times",
        metavar="BASIS",
        help="absolute or relative: whether a sub-agent's times count from its session's start, "
        "or from its own. Needed only where a session does not show it.",
    ),
]
