"""`--cov`: the lines of a backend that the cases have run."""

from collections.abc import Sequence

from kvconform.results import Lines


class LineCoverage:
    """Make it before the backend is imported, or its definitions count as not reached."""

    def __init__(self, packages: Sequence[str]) -> None:
        from coverage import Coverage

        self._coverage = Coverage(data_file=None, config_file=False, source=packages)
        self._coverage.set_option("run:disable_warnings", ["no-data-collected"])
        self._coverage.start()

    def stop(self) -> dict[str, Lines]:
        self._coverage.stop()
        analyses = map(self._coverage.analysis2, self._coverage.get_data().measured_files())
        return {file: Lines(lines, set(missed)) for file, lines, _, missed, _ in analyses}
