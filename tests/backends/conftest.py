"""Changes an installed engine's code for one test, and runs cases on it in this process."""

import json
import pkgutil
from inspect import getsourcelines, unwrap
from pathlib import Path
from types import CodeType

import pytest

from kvconform import load_implementation
from kvconform.catalog import catalog
from kvconform.driver.config import Subject
from kvconform.runner import run_case

ROOT = Path(__file__).parents[2]


def nested_code(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


class Engine:
    def __init__(self, name, baseline="baseline.json", **options):
        implementation = load_implementation(name)
        self._subject = Subject(implementation, implementation.declare(options), options)
        entries = json.loads((ROOT / "backends" / name / baseline).read_text())["known_failures"]
        self._reasons = {entry["case"]: entry["reason"] for entry in entries}

    def fails(self, case):
        return run_case(case, self._subject).outcome == "failed"

    def check_that_a_bug_is_caught(self, story, function_name, old, new):
        """Plant a bug. A default case of `story` must fail with it, and pass without it."""
        cases = [c for c in catalog() if c.id.partition("[")[0] == story and not c.is_thorough]
        with pytest.MonkeyPatch.context() as patch:
            rewrite(patch, function_name, (old, new))
            caught = next((c for c in cases if c.id not in self._reasons and self.fails(c)), None)
        assert caught
        assert not self.fails(caught)

    def check_that_a_fix_is_seen(self, script, *changes):
        """Apply a fix. Every known failure that the baseline blames on `script` alone must pass."""
        known = [
            case
            for case in catalog()
            if script in (reason := self._reasons.get(case.id, "")) and reason.count(".py") == 1
        ]
        assert known
        assert self.fails(known[-1])
        with pytest.MonkeyPatch.context() as patch:
            for change in changes:
                rewrite(patch, *change)
            assert [case.id for case in known if self.fails(case)] == []


def rewrite(patch, function_name, *edits):
    """Replace the function's code, by making each `(old, new)` edit in its source."""
    function = unwrap(pkgutil.resolve_name(function_name))
    code = function.__code__
    lines = Path(code.co_filename).read_text().splitlines(keepends=True)
    first = code.co_firstlineno - 1
    last = first + len(getsourcelines(function)[0])
    source = "".join(lines[first:last])
    for old, new in edits:
        assert old in source
        source = source.replace(old, new, 1)
    edited = "".join([*lines[:first], source, *lines[last:]])
    module = compile(edited, code.co_filename, "exec", dont_inherit=True)
    place = code.co_name, code.co_firstlineno
    (changed,) = (c for c in nested_code(module) if (c.co_name, c.co_firstlineno) == place)
    patch.setattr(function, "__code__", changed)


@pytest.fixture
def engine():
    return Engine
