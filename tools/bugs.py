"""Runs the scripts that show an engine's bugs: `bugs.py FOLDER [SCRIPT...]`.

Each must show its bug, unless the folder's table of bugs says that it is fixed. They run in one
process, because importing an engine takes most of their time.
"""

import re
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

_BUG_ROW = re.compile(
    r"^\| \[?`(?P<script>\w+\.py)`.* \| (?P<wrong_kv>Yes|No) \| (?P<report>[^|]+) "
    r"\| (?P<state>Present|Fixed) in [^|]+ \((ran|read)\) \|$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Bug:
    """A row of a page's table of bugs, whose columns backends/README.md describes."""

    script: str
    gives_wrong_kv: bool
    is_new: bool
    is_present: bool


def bugs_in(folder: Path) -> list[Bug]:
    readme = folder / "README.md"
    bugs = [
        Bug(
            script=row["script"],
            gives_wrong_kv=row["wrong_kv"] == "Yes",
            is_new=row["report"] == "None found",
            is_present=row["state"] == "Present",
        )
        for row in _BUG_ROW.finditer(readme.read_text(encoding="utf-8"))
    ]
    listed = sorted(bug.script for bug in bugs)
    scripts = sorted(script.name for script in folder.glob("[!_]*.py"))
    if listed != scripts:
        raise SystemExit(
            f"{readme} needs one row for each of {scripts}, and has well-formed rows for {listed}. "
            "backends/README.md describes the columns."
        )
    return bugs


def _shows(script: Path) -> bool:
    """Run a bug's script, and return whether it showed the bug, which it says by exiting with 0."""
    print(script.name, flush=True)
    sys.argv = [str(script)]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        return not end.code
    return True


def main(folder: str, *scripts: str) -> None:
    sys.path.insert(0, folder)
    bugs = [bug for bug in bugs_in(Path(folder)) if not scripts or bug.script in scripts]
    if unknown := set(scripts) - {bug.script for bug in bugs}:
        sys.exit(f"The table of bugs in {folder} has no script {min(unknown)}.")
    wrong = [bug.script for bug in bugs if _shows(Path(folder, bug.script)) != bug.is_present]
    if wrong:
        sys.exit(f"The table of bugs in {folder} is wrong about: {', '.join(wrong)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
