"""The two commands as the terminal sees them. Each gives its exit status."""

import difflib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from kvconform.config.operator.check import Verdict, check_file
from kvconform.config.operator.files import read_file, replace_file
from kvconform.config.operator.findings import FileError, Finding
from kvconform.config.operator.migrate import migrate
from kvconform.config.operator.search import BLOCK
from kvref.config import UPSTREAM_VERSION

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def check_files(
    names: Sequence[str], *, as_json: bool, allow_unknown: bool, check_host: bool
) -> int:
    verdicts = [check_file(n, allow_unknown=allow_unknown, check_host=check_host) for n in names]
    if as_json:
        print(json.dumps([_record(verdict) for verdict in verdicts], indent=2))
    else:
        for verdict in verdicts:
            for finding in verdict.problems:
                print(_problem_line(verdict.file, finding))
            print(_printable(f"{verdict.file}: {_summary(verdict)}"))
        print(f"Judged by the KV-cache settings of {UPSTREAM_VERSION}. Other keys are not judged.")
    return max(verdict.exit_status for verdict in verdicts)


def _record(verdict: Verdict) -> dict[str, object]:
    return {
        "file": verdict.file,
        "valid": verdict.exit_status == 0,
        "blocks": verdict.blocks,
        "problems": [asdict(finding) for finding in verdict.problems],
        "upstream_version": UPSTREAM_VERSION,
    }


def _summary(verdict: Verdict) -> str:
    outcome = ("valid", "invalid", "no verdict")[verdict.exit_status]
    if verdict.blocks:
        return f"{outcome} ({', '.join(verdict.blocks)})"
    return outcome if verdict.exit_status else f"no {BLOCK} block found"


def migrate_files(names: Sequence[str], *, write: bool) -> int:
    """Only the diff goes to standard output, so that it can be piped to `patch`."""
    return max(_migrate_file(name, write) for name in names)


def _migrate_file(name: str, write: bool) -> int:
    try:
        file = read_file(Path(name))
        migration = migrate(file.text)
        if write and migration.moves:
            replace_file(file, migration.text)
    except FileError as error:
        _tell(_problem_line(name, error.finding), f"{name}: left as it was")
        return error.exit_status
    _tell(*(_problem_line(name, finding) for finding in migration.findings))
    if any(finding.severity == "error" for finding in migration.findings):
        _tell(f"{name}: left as it was")
        return 1
    if not migration.moves:
        _tell(
            f"{name}: {'nothing to migrate' if migration.has_block else f'no {BLOCK} block found'}"
        )
        return 0
    diff = "".join(_diff(name, file.bom + file.text, file.bom + migration.text))
    sys.stdout.buffer.write(diff.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()
    _tell(*(f"{name}:{move.line}: {move.path}: {move.action}" for move in migration.moves))
    _tell(f"{name}: {'migrated' if write else 'not written; add --write to apply this'}")
    return 0


def _diff(name: str, old: str, new: str) -> Iterator[str]:
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
    for line in difflib.unified_diff(before, after, name, name):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _problem_line(name: str, finding: Finding) -> str:
    path = f"{finding.path}: " if finding.path else ""
    return _printable(f"{name}:{finding.line}: {finding.severity}: {path}{finding.message}")


def _tell(*lines: str) -> None:
    for line in lines:
        print(_printable(line), file=sys.stderr)


def _printable(line: str) -> str:
    """A key can hold anything, a line end or a terminal's escape codes included."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], line)
