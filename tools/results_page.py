"""docs/results.md, and its summary in the README, from the files and pages of backends/."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from bugs import Bug, bugs_in
from kvconform.gate.baseline import read_baseline
from kvconform.spec import CLAUSES
from kvconform.spec.clause import MANAGER_PROFILES, SERVER_PROFILES
from results import BACKENDS, Run, runs_of

_INTRODUCTION = """\
# Results

<!-- Generated from backends/ by `nox -s golden`. -->

Each row is the default run, as it stood when it was recorded, on unmodified code and on the CPU.
It also has the few cases of `--thorough` that its baseline lists, so the rows' sums differ.
A cell counts the cases that passed (✓), failed (✗), were cut short (…) and were unsupported (○).
A case is cut short if its conditions leave no room for its last steps. Unsupported means that
the adapter does not declare what the case needs: the engine may still have it. One bug can fail
many cases, so the counts do not rank the engines. Each engine's page traces its failures.
"""
_FORMS = {
    "passed": "{}\u00a0✓",
    "failed": "**{}\u00a0✗**",
    "cut_short": "{}\u00a0…",
    "unsupported": "{}\u00a0○",
}


def page() -> str:
    engines = [
        [f"{_link(folder, '../')} {run['version']} {_options(run)}".strip(), *_cells(run)]
        for folder in _engines()
        for run in sorted(
            runs_of(folder).values(), key=lambda r: (Version(r["version"]), _options(r))
        )
    ]
    connectors = [
        [f"`{Path(name).stem}`", *_cells(run)]
        for name, run in runs_of(BACKENDS / "connectors").items()
    ]
    head = [f"`{profile}`" for profile in MANAGER_PROFILES]
    parts = [_INTRODUCTION, "## Engines\n", markdown([["", *head], *engines])]
    parts += [
        "## Connectors\n",
        "Only the cases with a store run on [these](real-connectors.md).\n",
    ]
    parts += [markdown([["", *head], *connectors]), *_servers(), *_by_release()]
    return "\n".join(parts)


def _servers() -> list[str]:
    rows = [["", *(f"`{profile}`" for profile in SERVER_PROFILES)]]
    for name, run in runs_of(BACKENDS / "servers").items():
        rows.append([f"`{Path(name).stem}`", *_cells(run, SERVER_PROFILES)])
    introduction = "[These](../backends/servers/README.md) serve the canary.\n"
    return ["## Servers\n", introduction, markdown(rows)]


def summary() -> str:
    return f"{_bug_counts()}\n{_newest_releases()}"


def _bug_counts() -> str:
    by_folder = {folder: bugs_in(folder) for folder in [*_engines(), BACKENDS / "connectors"]}
    rows = [["", "Bugs", "Wrong KV", "No earlier report found", "Still present", "All three"]]
    for folder, bugs in by_folder.items():
        rows.append([_link(folder, ""), *_counts(bugs)])
    every_bug = [bug for bugs in by_folder.values() for bug in bugs]
    rows.append(["Total", *_counts(every_bug)])
    total, wrong_kv, new, present, all_three = _counts(every_bug)
    headline = (
        f"Work on the suite has turned up {total} bugs in engines and connectors. "
        f"We found no earlier report of **{new}**,\n**{present}** are still present in the newest "
        f"release, and **{wrong_kv}** give a request wrong KV. **{all_three}** are all three.\n"
    )
    return f"{headline}\n{markdown(rows)}"


def _counts(bugs: Sequence[Bug]) -> list[str]:
    counts = [
        len(bugs),
        sum(bug.gives_wrong_kv for bug in bugs),
        sum(bug.is_new for bug in bugs),
        sum(bug.is_present for bug in bugs),
        sum(bug.gives_wrong_kv and bug.is_new and bug.is_present for bug in bugs),
    ]
    return [str(count) for count in counts]


def _newest_releases() -> str:
    outcomes = ["Cases passed on the newest", "Failed", "Cut short", "Unsupported"]
    rows = [["Engine", "Releases run", *outcomes]]
    for folder in _engines():
        runs = list(_releases(folder).values())
        versions = runs[0]["version"]
        if len(runs) > 1:
            versions += f" to {runs[-1]['version']} ({len(runs)})"
        counts = sum(map(Counter, runs[-1]["profiles"].values()), Counter[str]())
        newest = (f"{counts[kind]:,}" for kind in _FORMS)
        rows.append([folder.name, versions, *newest])
    return markdown(rows)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    head, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *body])


def _engines() -> list[Path]:
    return [file.parent for file in sorted(BACKENDS.glob("*/engine.toml")) if runs_of(file.parent)]


def _releases(folder: Path) -> dict[str, Run]:
    """The runs with the default options, oldest first."""
    plain = [(name, run) for name, run in runs_of(folder).items() if not run["options"]]
    return dict(sorted(plain, key=lambda item: Version(item[1]["version"])))


def _by_release() -> Iterator[str]:
    for folder in (folder for folder in _engines() if len(_releases(folder)) > 1):
        failures = {
            run["version"]: Counter(e.clause for e in read_baseline(folder / name).known_failures)
            for name, run in _releases(folder).items()
        }
        rows = [
            [clause, *(str(counts[clause] or "") for counts in failures.values())]
            for clause in CLAUSES
            if any(clause in counts for counts in failures.values())
        ]
        yield f"## Failures of {folder.name}, by release\n"
        yield f"[Its page](../backends/{folder.name}/README.md#releases) traces each change.\n"
        yield markdown([["Clause", *failures], *rows])


def _link(folder: Path, root: str) -> str:
    return f"[{folder.name}]({root}backends/{folder.name}/README.md)"


def _options(run: Run) -> str:
    return " ".join(f"`{key}={value}`" for key, value in run["options"].items())


def _cells(run: Run, profiles: Sequence[str] = MANAGER_PROFILES) -> Iterator[str]:
    for counts in (run["profiles"].get(profile, {}) for profile in profiles):
        yield " ".join(form.format(counts[kind]) for kind, form in _FORMS.items() if kind in counts)
