"""A user's folder, in which tests write adapters and run the real command."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import forked_cli
import psutil
import pytest

ADAPTER = """\
import dataclasses, os, pathlib, sys, time
from kvconform import protocol
from kvconform.adapters import kvref

LISTED = {{"memory": "listed"}}

class Manager(kvref.Manager):
{manager}

class Implementation(kvref.Implementation):
    def declare(self, options):
        sound = kvref.kvconform_implementation.declare(LISTED)
        return dataclasses.replace(sound, **{{"name": {name!r}, **dict({declares})}})

    def create(self, setup):
        return Manager(dataclasses.replace(setup, options=LISTED))

kvconform_implementation = Implementation()
{then}
"""

SCENARIO = {
    "version": 1,
    "llm_args": {"kv_cache_config": {"tokens_per_block": 4, "max_tokens": 256}},
    "layers": [{"kind": "full"}],
    "steps": [
        {"op": "admit", "request": "a", "tokens": [[0, 8], 100], "expect": {"reused": 0}},
        {"op": "prefill", "request": "a"},
        {"op": "decode", "request": "a", "tokens": [7]},
        {"op": "finish", "request": "a"},
        {"op": "probe", "tokens": [[0, 8]], "expect": {"matched": 8}},
    ],
}


@dataclass(frozen=True)
class Ran:
    status: int
    output: str
    report: dict | None

    def expect(self, status: int, *phrases: str) -> "Ran":
        """The exit status, a plain message with these phrases, and a report that agrees."""
        assert self.status == status, self.output
        assert "Traceback" not in self.output
        for phrase in phrases:
            assert phrase in self.output
        if self.report is not None:
            assert self.report["verdict"] == ("pass", "fail", "broken")[status]
        return self

    @property
    def outcomes(self) -> list[str]:
        return [case["outcome"] for case in self.report["cases"]]


class Project:
    def __init__(self, root: Path) -> None:
        self.folder = root / "project"
        self.folder.mkdir()
        self.report_folder = root / "report"
        # Like the installed script, and unlike `python -m`, this leaves the folder off sys.path.
        self.script = root / "bin" / "kvconform"
        self.script.parent.mkdir()
        self.script.write_text(f"#!{sys.executable}\nfrom kvconform.cli import main\nmain()\n")
        self.script.chmod(0o755)
        self.environment = os.environ | {"PATH": f"{self.script.parent}:{os.environ['PATH']}"}

    def write(self, name: str, text: str) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def adapter(
        self, manager: str = "pass", *, declares: str = "", then: str = "", path: str = "mine.py"
    ) -> None:
        """The reference under another name, with these changes to its manager and declaration."""
        body = textwrap.indent(textwrap.dedent(manager), "    ")
        then = textwrap.dedent(then)
        self.write(path, ADAPTER.format(manager=body, name=path, declares=declares, then=then))

    def scenario(self, name: str = "story.json", **changes: object) -> str:
        self.write(name, json.dumps(SCENARIO | changes))
        return name

    def survivors(self, name: str) -> list[int]:
        """Those of the process ids in this file that still run."""
        running = []
        for pid in map(int, (self.folder / name).read_text().split()):
            with suppress(psutil.NoSuchProcess):
                running += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
        return running

    def start(self, *arguments: str, python: tuple[str, ...] = ()) -> subprocess.Popen:
        verb, *rest = arguments
        return subprocess.Popen(
            [sys.executable, *python, self.script, verb, f"--report={self.report_folder}", *rest],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, process: subprocess.Popen) -> Ran:
        try:
            output, _ = process.communicate(timeout=240)
        finally:
            process.kill()
        return Ran(process.returncode, output, self._report())

    def command(self, *arguments: str, python: tuple[str, ...] = ()) -> Ran:
        """With options for Python, it gets an interpreter of its own."""
        if python:
            return self.finish(self.start(*arguments, python=python))
        verb, *rest = arguments
        words = [verb, f"--report={self.report_folder}", *map(str, rest)]
        status, output = forked_cli.call(words, self.folder, self.environment, timeout=240)
        return Ran(status, output, self._report())

    def _report(self) -> dict | None:
        path = self.report_folder / "report.json"
        return json.loads(path.read_text()) if path.exists() else None

    def shell(self, line: str) -> Ran:
        done = subprocess.run(
            ["bash", "-c", line],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        return Ran(done.returncode, done.stdout, None)


@pytest.fixture
def project(tmp_path: Path) -> Project:
    return Project(tmp_path)


@pytest.fixture(scope="session")
def core_cases():
    """Gives the `--case` options for the first few cases of the core profile."""
    from kvconform.catalog import catalog

    ids = [case.id for case in catalog() if case.profile == "core"]
    return lambda count: [f"--case={case}" for case in ids[:count]]


@pytest.fixture
def program():
    """Finds a program that pip cannot install. `.ci/run` installs them, and allows no skip."""

    def find(name):
        if (path := shutil.which(name)) is None and not os.environ.get("KVCONFORM_HAS_PROGRAMS"):
            pytest.skip(f"{name} is not installed")
        assert path, f"{name} is not installed"
        return path

    return find


def pytest_collection_modifyitems(config, items):
    if "KVCONFORM_TURN" in os.environ:
        deselect_other_turns(config, items, int(os.environ["KVCONFORM_TURN"]))
    # The longest test goes first, so that no worker is left waiting for it.
    items.sort(key=lambda item: item.name != "test_situations_are_reached")


def deselect_other_turns(config, items, turn):
    """CI sets another turn for each commit, so that in time every test runs."""
    kept, deselected = [], []
    for index, item in enumerate(items):
        mark = item.get_closest_marker("in_turns")
        if mark and (index + turn) % mark.args[0]:
            deselected.append(item)
        else:
            kept.append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = kept
