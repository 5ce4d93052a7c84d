"""Which cases the arguments mean."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvconform.catalog import catalog, load_case, quick_cases
from kvconform.fuzz.exploration import exploration_cases, slices
from kvconform.gate.arguments import Arguments, UsageError, parse_shard
from kvconform.gate.baseline import Baseline
from kvconform.gate.keywords import matcher
from kvconform.jsonfiles import ScenarioError
from kvconform.loading import nearest
from kvconform.server import catalog as server_catalog
from kvconform.server.case import ServerCase
from kvconform.server.walks import exploration_case
from kvconform.sim.case import Case
from kvconform.spec import CLAUSES, PROFILES

AnyCase = Case | ServerCase


@dataclass(frozen=True)
class Selected:
    cases: dict[str, AnyCase] = field(default_factory=dict)
    """The cases by id, in the order to report them."""
    files: dict[str, str] = field(default_factory=dict)
    """The file of each case that was given as one."""
    whole: bool = False
    """Whether this is all of the default run."""

    def only(self, ids: Iterable[str]) -> "Selected":
        wanted = set(ids)
        cases = {name: case for name, case in self.cases.items() if name in wanted}
        return Selected(cases, self.files, self.whole and len(cases) == len(self.cases))


def select(arguments: Arguments, baseline: Baseline | None = None) -> Selected:
    """Select the cases. Values of one option add up, and different options narrow each other."""
    if arguments.files:
        return _from_files(arguments, arguments.files)

    files = [file for path in arguments.scenarios for file in _files_in(Path(path))]
    own = _from_files(arguments, files)
    everything = [*_catalog_for(arguments), *own.cases.values(), *_exploration_for(arguments)]
    matches = matcher(arguments.keyword)
    _require_known("clause", arguments.clauses, CLAUSES)
    _require_known("profile", [*arguments.profiles, *arguments.required], PROFILES)
    _require_known("case", arguments.cases, {name for case in everything for name in _names(case)})
    # A case that is named, or that the baseline lists, runs even if it is one of `--thorough`.
    listed = baseline.entries if baseline else {}
    usual = [c for c in everything if arguments.thorough or not c.is_thorough or c.id in listed]
    cases = {
        case.id: case
        for case in (everything if arguments.cases else usual)
        if _admits(arguments.clauses, case.clauses)
        and _admits(arguments.profiles, [case.profile])
        and _admits(arguments.cases, _names(case))
        and (not arguments.quick or _is_quick(case) or case.is_asked_for)
        and (not arguments.keyword or matches(case.id, case.clauses))
    }
    if not cases:
        raise UsageError(_why_nothing_matches(arguments))
    if arguments.shard is not None:
        index, count = parse_shard(arguments.shard)
        if count > len(cases):
            raise UsageError(
                f"--shard={arguments.shard} makes more shards than the {len(cases)} cases."
            )
        cases = dict(list(cases.items())[index - 1 :: count])
    return Selected(cases, own.files, whole=cases.keys() >= {case.id for case in usual})


def _why_nothing_matches(arguments: Arguments) -> str:
    asked = {
        "--clause": arguments.clauses,
        "--profile": arguments.profiles,
        "--case": arguments.cases,
        "-k": [arguments.keyword] if arguments.keyword else [],
    }
    flags = [f"{flag}={value}" for flag, values in asked.items() for value in values]
    if arguments.quick:
        flags.append("--quick")
    start = f"No case matches {' '.join(flags)}"
    if arguments.is_for_a_server:
        return f"{start}, among those for a running server."
    return (
        f"{start}, among those for a cache manager. "
        "--impl names a server only if it begins with http:// or https://."
    )


def _catalog_for(arguments: Arguments) -> Sequence[AnyCase]:
    return server_catalog.catalog() if arguments.is_for_a_server else catalog()


def _exploration_for(arguments: Arguments) -> Iterable[AnyCase]:
    seconds = arguments.fuzz or 0
    if arguments.is_for_a_server:
        return [exploration_case(name, share) for name, share in slices(seconds, workers=1)]
    return exploration_cases(seconds, arguments.workers or 1)


def _is_quick(case: AnyCase) -> bool:
    return case.is_quick if isinstance(case, ServerCase) else case.id in quick_cases()


def _files_in(path: Path) -> list[str]:
    if not (files := sorted(path.rglob("*.json")) if path.is_dir() else [path]):
        raise UsageError(f"--scenarios: {path} has no .json file.")
    return list(map(str, files))


def _from_files(arguments: Arguments, files: Iterable[str]) -> Selected:
    load = server_catalog.load_case if arguments.is_for_a_server else load_case
    try:
        loaded: dict[str, AnyCase] = {file: load(Path(file)) for file in files}
    except ScenarioError as error:
        raise UsageError(str(error)) from error
    return Selected(
        cases={case.id: replace(case, is_thorough=False) for case in loaded.values()},
        files={case.id: file for file, case in loaded.items()},
    )


def _names(case: AnyCase) -> tuple[str, str]:
    return case.id, case.id.partition("[")[0]


def _admits(wanted: Collection[str], offered: Iterable[str]) -> bool:
    return not wanted or any(name in wanted for name in offered)


def _require_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"No {kind} is called {name!r}. {nearest(name, known)}")
