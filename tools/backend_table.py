"""The tables of what backends and connectors pass, from the baselines that they are held to."""

import re
from pathlib import Path

from kvconform.catalog import catalog
from kvconform.report.baseline import Baseline, read_baseline
from kvconform.sim.case import Case
from kvconform.spec import PROFILES

_TOPICS = {
    "LoRA": r"store_keeps.*=lora",
    "Salt": r"store_keeps.*=salt",
    "Media": r"store_keeps.*=media\]",
    "Their position": r"store_keeps.*=media-position",
    "Model": r"store_serves_only_its_own_model",
    "Data type": r"store_is_shared.*=dtype",
    "Layout": r"store_is_shared.*=layout",
    "Block size": r"store_is_shared.*=block",
    "Ranks": r"store_is_shared.*=ranks|evicted_prefix.*ranks=",
    "Saved is hit": r"evicted_prefix_comes_back_from_the_store(?!.*ranks=)",
    "Damaged entry": r"damaged_entry",
    "Full store": r"full_store",
    "Abort in a load": r"request_ends_while_its_store_loads",
}


def table(folder: Path) -> str:
    rows = [["Backend", "Options", *(f"`{profile}`" for profile in PROFILES)]]
    for path in sorted(folder.glob("*/baseline*.json"), key=lambda p: (p.parent, p.stem)):
        baseline = read_baseline(path)
        version = baseline.implementation.version if baseline.implementation else ""
        options = ", ".join(f"`{key}={value}`" for key, value in (baseline.options or {}).items())
        cells = [_cell(baseline, profile) for profile in PROFILES]
        rows.append([f"{path.parent.name} {version}", options, *cells])
    return _markdown(rows)


def connector_table(folder: Path) -> str:
    baselines = {path.stem: read_baseline(path) for path in sorted(folder.glob("*.json"))}
    rows = [["", *(f"`{name}`" for name in baselines)]]
    for topic, pattern in _TOPICS.items():
        cases = [case for case in catalog() if re.match(pattern, case.id)]
        rows.append([topic, *(_outcome(baseline, cases) for baseline in baselines.values())])
    rows.append(["All known failures", *(str(len(b.entries)) for b in baselines.values())])
    return _markdown(rows)


def _markdown(rows: list[list[str]]) -> str:
    head, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *body])


def _outcome(baseline: Baseline, cases: list[Case]) -> str:
    if any(case.id in baseline.entries for case in cases):
        return "**fails**"
    is_shared = True in baseline.traits["shares_store"]
    is_run = any(
        case.needs <= set(baseline.capabilities)
        and (is_shared or "shares_store" not in case.traits)
        for case in cases
    )
    return "passes" if is_run else ""


def _cell(baseline: Baseline, profile: str) -> str:
    cases = [case for case in catalog() if case.profile == profile]
    declared = [case.needs <= set(baseline.capabilities) for case in cases]
    extent = "all" if all(declared) else "part" if any(declared) else "none"
    failures = sum(case.id in baseline.entries for case in cases)
    return f"{extent}, **{failures} fail**" if failures else extent
