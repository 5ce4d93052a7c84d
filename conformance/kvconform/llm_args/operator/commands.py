"""What `config check` and `config migrate` print, and their exit statuses."""

import difflib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from kvconform.llm_args.operator.check import Verdict, check_file
from kvconform.llm_args.operator.files import is_unrelated, read_file, replace_file
from kvconform.llm_args.operator.findings import EXIT_STATUS, FileError, Finding, Outcome
from kvconform.llm_args.operator.kinds import is_shell_script
from kvconform.llm_args.operator.migrate import migrate
from kvconform.llm_args.operator.models import BLOCK
from kvconform.llm_args.operator.releases import READ, RELEASES, takers, who_takes

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_NO_BLOCK = f"no {BLOCK} block found"
_IS_VALID: dict[Outcome, bool | None] = {
    "valid": True,
    "unconfirmed": None,
    "no settings": None,
    "invalid": False,
    "no verdict": False,
}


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
            if release is None and _shows_release_range(verdict):
                print(_printable(f"{verdict.file}: {who_takes('all its keys', verdict.spans)}"))
            print(_printable(f"{verdict.file}: {_summary(verdict)}"))
        if any(verdict.blocks for verdict in verdicts):
            print(
                f"Only KV-cache settings were judged, for TensorRT-LLM {_scope(release)}. "
                "The rules come from its documentation and source, and no server was started."
            )
    return max((verdict.exit_status for verdict in verdicts), default=0)


def _shows_release_range(verdict: Verdict) -> bool:
    """Whether to print which releases take the file's keys.

    That range ignores unknown keys, so for an unconfirmed file it is reliable only if it is empty.
    """
    if verdict.outcome == "unconfirmed":
        return not takers(verdict.spans)
    return verdict.outcome == "valid"


def _scope(release: Version | None) -> str:
    if release is None:
        return f"{READ[0]} to {READ[-1]} (choose one with --release)"
    return str(release) if release in READ else f"{release} (inferred from the releases near it)"


def _record(verdict: Verdict, release: Version | None) -> dict[str, object]:
    fitting = takers(verdict.spans) if verdict.outcome == "valid" else []
    return {
        "file": verdict.file,
        "verdict": verdict.outcome,
        "valid": _IS_VALID[verdict.outcome],
        "blocks": verdict.blocks,
        "problems": [_problem_record(finding) for finding in verdict.problems],
        "upstream_version": f"TensorRT-LLM {release or RELEASES[-1]}",
        "release": str(release) if release else None,
        "oldest_release": str(fitting[0]) if fitting else None,
        "newest_release": str(fitting[-1]) if fitting and RELEASES[-1] not in fitting else None,
    }


def _problem_record(finding: Finding) -> dict[str, object]:
    return {
        "severity": finding.severity,
        "line": finding.line,
        "path": finding.path,
        "message": finding.message,
    }


def _summary(verdict: Verdict) -> str:
    if verdict.outcome == "no settings":
        return _NO_BLOCK
    if verdict.blocks:
        return f"{verdict.outcome} ({', '.join(verdict.blocks)})"
    return verdict.outcome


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
        return EXIT_STATUS[error.outcome]
    _tell(*(_problem_line(name, finding) for finding in migration.findings))
    if any(finding.severity == "error" for finding in migration.findings):
        _tell(f"{name}: left as it was")
        return 1
    if migration.moves and release is None:
        takers_of_result = who_takes("the known keys of the result", migration.spans)
        _tell(f"{name}: {takers_of_result}")
    if not migration.moves:
        outcome = "nothing to migrate" if migration.has_block else _NO_BLOCK
        _tell(f"{name}: {outcome}")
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
