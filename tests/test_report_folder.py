"""`--report` replaces only what an earlier report wrote, and never leaves an older pass."""

import errno
import os

import pytest

from kvconform.gate.arguments import Arguments
from kvconform.gate.runs import no_verdict
from kvconform.report import folder
from kvconform.report.model import CaseReport

SCENARIO = {"version": 1, "steps": []}


def report(verdict="broken", failing=()):
    cases = [
        CaseReport(
            id=name,
            clauses=[],
            profile="core",
            outcome="failed",
            scenario=folder.scenario_name(name),
            scenario_content=SCENARIO,
        )
        for name in failing
    ]
    empty = no_verdict(Arguments("mine"), "")
    return empty.model_copy(update={"verdict": verdict, "cases": cases})


def contents(path):
    return {str(f.relative_to(path)): f.read_text() for f in path.rglob("*") if f.is_file()}


def test_a_folder_with_the_users_own_page_is_refused_and_left_whole(project):
    for name in "index.html", "summary.md", "scenarios/kept.scenario.json":
        project.write(f"site/{name}", "mine")
    before = contents(project.folder / "site")
    project.shell("kvconform run --case=typo --report=site").expect(2, "no part of a report")
    assert contents(project.folder / "site") == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("report.json", '{"version": 1, "tests": []}'),
        ("junit.xml", '<testsuites name="pytest"><testsuite name="run"/></testsuites>'),
        ("summary.md", "# Notes\n\n## kvconform: kvref 1: PASS"),
        ("badge.svg", '<svg aria-label="coverage: 80%"/>'),
        ("index.html", "<!DOCTYPE html><title>kvconform: our notes</title>"),
    ],
)
def test_a_file_in_the_place_of_an_earlier_reports_is_kept_and_the_pass_goes(tmp_path, name, text):
    folder.write_report(report("pass"), tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(OSError, match="no part of a report"):
        folder.write_report(report(), tmp_path)
    assert contents(tmp_path) == {name: text}


def test_only_the_scenarios_of_the_earlier_report_are_deleted(tmp_path):
    folder.write_report(report("fail", ["old", "kept"]), tmp_path)
    (tmp_path / "scenarios/kept.scenario.json").rename(tmp_path / "scenarios/new.scenario.json")
    written = folder.write_report(report("fail", ["new"]), tmp_path)
    assert written.cases[0].scenario == "scenarios/new.2.scenario.json"
    assert contents(tmp_path / "scenarios").keys() == {"new.scenario.json", "new.2.scenario.json"}


@pytest.mark.parametrize("files_that_fit", [0, 2])
def test_a_full_disk_leaves_no_pass(tmp_path, monkeypatch, files_that_fit):
    folder.write_report(report("pass"), tmp_path)
    room = iter(range(files_that_fit))

    def write(path, text):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        path.write_text(text)

    monkeypatch.setattr(folder, "replace_file", write)
    with pytest.raises(OSError, match="No space left"):
        folder.write_report(report("pass"), tmp_path)
    assert contents(tmp_path) == {}
