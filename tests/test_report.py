"""`report.json`, and the terminal's view of it."""

import json
import sys
from pathlib import Path

import jsonschema
import pytest

import kvconform
from kvconform.catalog import catalog

SCHEMA = json.loads((Path(__file__).parents[1] / "schemas/report.schema.json").read_text())
RAISES = "def admit(self, request): print('some clue'); raise ValueError(request.tokens[:2])"


@pytest.mark.parametrize(
    ("manager", "status"), [("pass", 0), (RAISES, 1), ("def (", 2)], ids=["pass", "fail", "broken"]
)
def test_every_verdict_fits_the_schema(project, core_cases, manager, status):
    project.adapter(manager)
    report = project.command("run", "--impl=mine", *core_cases(2)).expect(status).report
    jsonschema.validate(report, SCHEMA)


def test_the_report_records_how_the_run_was_made(project, core_cases):
    arguments = ["--impl-option=memory=listed", "--seed=81", *core_cases(1)]
    report = project.command("run", *arguments).expect(0, "partial run of 1 case").report

    assert report["version"] == 1
    assert report["suite"]["version"] == kvconform.__version__
    assert report["implementation"] == {"name": "kvref", "version": kvconform.__version__}
    assert (report["seed"], report["device"]) == (81, None)
    assert report["options"] == {"memory": "listed"}
    assert "reuse" in report["capabilities"]
    assert "tensors" not in report["capabilities"]
    assert report["traits"]["eviction"] == ["lru"]
    assert (report["complete"], report["selection"]["whole"]) == (True, False)
    assert set(report["cases"][0]) == {"id", "clauses", "profile", "outcome"}


def test_traits_of_the_adapters_own_types_are_reported_as_plain_values(project, core_cases):
    project.adapter(
        """
        def layout(self):
            traits = protocol.Traits(publishes=Word("computed"))
            return dataclasses.replace(super().layout(), traits=traits)
        """,
        then="class Word(str): ...",
    )
    traits = project.command("run", "--impl=mine", *core_cases(1)).expect(0).report["traits"]
    assert traits["publishes"] == ["computed"]


def test_a_bad_argument_replaces_an_earlier_pass(project, core_cases):
    project.command("run", "--impl-option=memory=listed", *core_cases(1)).expect(0)
    assert project.command("run", "--clause=NONE-1").report["verdict"] == "broken"


def test_an_unwritable_folder_is_refused_before_anything_is_loaded(project):
    project.adapter(then="pathlib.Path('loaded').touch()")
    project.command("run", "--impl=mine", "--report=mine.py/out").expect(2, "Cannot write")
    assert not (project.folder / "loaded").exists()


def test_the_rerun_command_is_one_line_that_gives_the_same_failure(project, core_cases):
    project.adapter(RAISES)
    project.environment["COLUMNS"] = "40"
    arguments = ["--impl=mine", "--impl-option=note=a 'b' $c", "--seed=5", "--device=cpu"]
    ran = project.command("run", *arguments, *core_cases(3)).expect(1, "some clue")
    first = ran.report["cases"][0]

    assert ran.output.count("FAILED") == 1
    assert first["rerun"] + "\n" in ran.output
    project.shell(f"{first['rerun']} --report=again").expect(1)
    again = json.loads((project.folder / "again/report.json").read_text())
    assert again["cases"] == [first]
    assert again["device"] == "cpu"
    assert again["options"] == {"note": "a 'b' $c"}


def test_a_closed_pipe_does_not_change_the_status(project):
    line = f"kvconform replay {project.scenario()} --impl-option=memory=listed | true"
    assert project.shell(f"set -o pipefail; {line}").expect(0).output == ""


def test_help_imports_nothing_heavy(project):
    ran = project.shell(f"{sys.executable} -X importtime -m kvconform --help").expect(0, "replay")
    imported = {line.rpartition("|")[2].strip() for line in ran.output.splitlines()}
    assert "kvconform.cli" in imported
    assert not imported & {"numpy", "pydantic", "pytest", "torch"}


def test_the_failure_shown_in_full_is_the_one_with_the_smallest_pool(project):
    project.adapter(RAISES)
    core = [case for case in catalog() if case.profile == "core"]
    large = max(core, key=lambda case: case.config.setting("max_tokens"))
    small = min(core[core.index(large) :], key=lambda case: case.config.setting("max_tokens"))
    ran = project.command("run", "--impl=mine", f"--case={large.id}", f"--case={small.id}")
    ran.expect(1, small.id, "and 1 more")
    assert large.id not in ran.output
