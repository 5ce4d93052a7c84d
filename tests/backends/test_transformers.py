"""Needs transformers: `nox -s backends -- transformers` runs it."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

BASELINE = Path(__file__).parents[2] / "backends/transformers/baseline.json"
FIXES = [
    ("continuous_api.py", "elif state.status == RequestStatus.PREFILLING:", "else:"),
    (
        "scheduler.py",
        "cancelled_states.append(state)",
        "cancelled_states.append(state); state.status = RequestStatus.FINISHED",
    ),
]


def test_fixes_upstream_would_turn_the_known_failures_green(project):
    """This shows that the known failures come from transformers, and not from the adapter."""
    copy = project.folder / "transformers"
    shutil.copytree(Path(find_spec("transformers").origin).parent, copy)
    for name, old, new in FIXES:
        path = copy / "generation/continuous_batching" / name
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))
    cases = [entry["case"] for entry in json.loads(BASELINE.read_text())["known_failures"]]
    project.environment["PYTHONPATH"] = str(project.folder)
    ran = project.command("run", "--impl=transformers", *(f"--case={case}" for case in cases))
    assert ran.expect(0).outcomes == ["passed"] * len(cases)
