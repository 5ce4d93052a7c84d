"""`--cov`: the lines of a backend that the cases have run."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from kvconform.results import Lines


class LineCoverage:
    """Measures coverage. Create it before importing the backend, or definitions count as missed."""

    def __init__(self, names: Sequence[str]) -> None:
        from coverage import Coverage

        self._paths = [path.resolve() for name in names for path in _locate(name)]
        folders = [str(path if path.is_dir() else path.parent) for path in self._paths]
        self._coverage = Coverage(data_file=None, config_file=False, source=folders)
        self._coverage.set_option("run:disable_warnings", ["no-data-collected"])
        self._coverage.start()

    def stop(self) -> dict[str, Lines]:
        self._coverage.stop()
        measured = self._coverage.get_data().measured_files()
        wanted = [file for file in measured if any(map(Path(file).is_relative_to, self._paths))]
        analyses = map(self._coverage.analysis2, wanted)
        return {file: Lines(lines, set(missed)) for file, lines, _, missed, _ in analyses}


def _locate(name: str) -> list[Path]:
    """The folders or the file of a folder, package or module, found without importing anything.

    Given a dotted name, coverage imports its parent and then forgets it. A package such as torch
    does not survive being imported twice.
    """
    if Path(name).exists():
        return [Path(name)]
    top, *below = name.split(".")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    spec = find_spec(top) if top.isidentifier() else None
    if spec is None:
        return []
    if spec.submodule_search_locations is None:
        return [Path(spec.origin)] if spec.origin and not below else []
    packages = [Path(folder, *below) for folder in spec.submodule_search_locations]
    modules = [path.with_suffix(".py") for path in packages]
    return [path for path in (*packages, *modules) if path.exists()]
