"""The files that make up a trace."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kvconform.driver.errors import NoVerdict
from kvconform.perf.workloads.formats.ragpulse import LENGTH_FILES
from kvconform.perf.workloads.rows import Row, read_rows


def files_at(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for its files of rows."""
    return [file for path in paths for file in _files_at(path)]


def rows_of(files: Iterable[Path]) -> Iterator[Row]:
    """Raises `NoVerdict` at the end if a file only repeats rows that other files have."""
    contents: list[tuple[Path, set[int]]] = []
    for file in files:
        digests = set()
        for row in read_rows(file):
            digests.add(hash(json.dumps(row.fields, sort_keys=True)))
            yield row
        contents.append((file, digests))
    _refuse_copies(contents)


def _refuse_copies(contents: Sequence[tuple[Path, set[int]]]) -> None:
    seen: set[int] = set()
    repeated: set[int] = set()
    for _, digests in contents:
        repeated |= digests & seen
        seen |= digests
    for file, digests in reversed(contents):
        if digests and digests <= repeated:
            others = [
                str(other) for other, rows in contents if rows is not digests and rows & digests
            ]
            raise NoVerdict(
                f"every row of {file} is also in {' or '.join(others[:3])}, and would be "
                "replayed twice. Name the files to replay, each of them once."
            )


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists():
        raise NoVerdict(f"cannot read {path}: No such file or directory")
    if not path.is_dir():
        raise NoVerdict(f"{path} is neither a regular file nor a folder.")
    files = sorted(filter(_holds_rows, path.iterdir()))
    if not files:
        raise NoVerdict(f"the folder {path} has no trace: no .json or .jsonl file, gzipped or not.")
    return files


def _holds_rows(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    is_json = name.endswith((".json", ".jsonl"))
    return is_json and not name.startswith(".") and name not in LENGTH_FILES and path.is_file()
