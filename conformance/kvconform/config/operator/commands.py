"""The two commands as the terminal sees them. Each gives its exit status."""

import difflib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from packaging.version import Version

from kvconform.config.operator.check import Verdict, check_file
from kvconform.config.operator.files import is_unrelated, read_file, replace_file
from kvconform.config.operator.findings import FileError, Finding
from kvconform.config.operator.kinds import is_shell_script
from kvconform.config.operator.migrate import migrate
from kvconform.config.operator.releases import READ, RELEASES, Span, in_words, takers
from kvconform.config.operator.search import BLOCK
from kvref.config import UPSTREAM_VERSION

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def check_files(
    names: Sequence[str],
    *,
    as_json: bool,
    allow_unknown: bool,
    check_host: bool,
    skip_unrelated: bool,
    release: Version | None,
) -> int:
    verdicts = [
        check_file(name, allow_unknown=allow_unknown, check_host=check_host, release=release)
        for name in names
        if not (skip_unrelated and is_unrelated(Path(name)))
    ]
    if as_json:
        print(json.dumps([_record(verdict, release) for verdict in verdicts], indent=2))
    elif verdicts:
        for verdict in verdicts:
            for finding in verdict.problems:
                print(_problem_line(verdict.file, finding))
            if verdict.blocks and not verdict.exit_status and not release:
                releases = in_words(verdict.spans)
                print(_printable(f"{verdict.file}: its keys are taken by {releases}"))
            print(_printable(f"{verdict.file}: {_summary(verdict)}"))
        print(
            f"KV-cache keys were judged for TensorRT-LLM {_scope(release)}, and their values by "
            f"the rules of {UPSTREAM_VERSION}. Other keys are not judged."
        )
    return max((verdict.exit_status for verdict in verdicts), default=0)


def _scope(release: Version | None) -> str:
    if release is None:
        return f"{READ[0]} to {READ[-1]} (choose one with --release)"
    return str(release) if release in READ else f"{release} (inferred from the releases near it)"


def _record(verdict: Verdict, release: Version | None) -> dict[str, object]:
    fitting = takers(verdict.spans) if verdict.blocks and not verdict.exit_status else []
    return {
        "file": verdict.file,
        "valid": verdict.exit_status == 0,
        "blocks": verdict.blocks,
        "problems": [asdict(finding) for finding in verdict.problems],
        "upstream_version": UPSTREAM_VERSION,
        "release": str(release) if release else None,
        "oldest_release": str(fitting[0]) if fitting else None,
        "newest_release": str(fitting[-1]) if fitting and RELEASES[-1] not in fitting else None,
    }


def _summary(verdict: Verdict) -> str:
    if not verdict.is_yaml:
        return "not checked"
    outcome = ("valid", "invalid", "no verdict")[verdict.exit_status]
    if verdict.blocks:
        return f"{outcome} ({', '.join(verdict.blocks)})"
    return outcome if verdict.exit_status else f"no {BLOCK} block found"


def migrate_files(names: Sequence[str], *, write: bool, release: Version | None) -> int:
    """Only the diff goes to standard output, so that it can be piped to `patch`."""
    return max(_migrate_file(name, write, release) for name in names)


def _migrate_file(name: str, write: bool, release: Version | None) -> int:
    try:
        file = read_file(Path(name))
        if is_shell_script(name, file.text):
            raise FileError("This is a shell script. Edit the YAML in it by hand.")
        migration = migrate(file.text, release)
        if write and migration.moves:
            replace_file(file, migration.text)
    except FileError as error:
        _tell(_problem_line(name, error.finding), f"{name}: left as it was")
        return error.exit_status
    _tell(*(_problem_line(name, finding) for finding in migration.findings))
    if any(finding.severity == "error" for finding in migration.findings):
        _tell(f"{name}: left as it was")
        return 1
    if migration.has_block:
        _tell(f"{name}: {_oldest_reader(migration.spans)}")
    if not migration.moves:
        outcome = "nothing to migrate" if migration.has_block else f"no {BLOCK} block found"
        _tell(f"{name}: {outcome}")
        return 0
    diff = "".join(_diff(name, file.bom + file.text, file.bom + migration.text))
    sys.stdout.buffer.write(diff.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()
    _tell(*(f"{name}:{move.line}: {move.path}: {move.action}" for move in migration.moves))
    _tell(f"{name}: {'migrated' if write else 'not written; add --write to apply this'}")
    return 0


def _oldest_reader(spans: frozenset[Span]) -> str:
    taken = f"the result's keys are taken by {in_words(spans)}"
    fitting = takers(spans)
    return f"{taken}, so the oldest release known to read it is {fitting[0]}" if fitting else taken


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
