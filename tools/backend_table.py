"""The table of profiles by backend, from the baselines that CI holds each backend to."""

from pathlib import Path

from kvconform.catalog import catalog
from kvconform.report.baseline import Baseline, read_baseline
from kvconform.spec import PROFILES


def table(folder: Path) -> str:
    rows = [["Backend", "Options", *(f"`{profile}`" for profile in PROFILES)]]
    rows.append(["---"] * len(rows[0]))
    for path in sorted(folder.glob("*/baseline*.json"), key=lambda p: (p.parent, p.stem)):
        baseline = read_baseline(path)
        version = baseline.implementation.version if baseline.implementation else ""
        options = ", ".join(f"`{key}={value}`" for key, value in (baseline.options or {}).items())
        cells = [_cell(baseline, profile) for profile in PROFILES]
        rows.append([f"{path.parent.name} {version}", options, *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cell(baseline: Baseline, profile: str) -> str:
    cases = [case for case in catalog() if case.profile == profile]
    declared = [case.needs <= set(baseline.capabilities) for case in cases]
    extent = "all" if all(declared) else "part" if any(declared) else "none"
    failures = sum(case.id in baseline.entries for case in cases)
    return f"{extent}, **{failures} fail**" if failures else extent
