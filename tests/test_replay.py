"""`kvconform replay`."""

import pytest

LISTED = "--impl-option=memory=listed"


def test_scenarios_that_hold(project):
    files = [project.scenario("b.json"), project.scenario("deep/b.json")]
    ran = project.command("replay", *files, LISTED).expect(0, "partial run of 2 cases")
    assert ran.outcomes == ["passed", "passed"]
    assert ran.report["selection"]["files"] == files


def test_an_unmet_expectation_fails_and_can_be_rerun(project):
    step = {"op": "admit", "request": "a", "tokens": [[0, 8]], "expect": {"reused": 4}}
    file = project.scenario("it's [odd].json", steps=[step])
    ran = project.command("replay", file, LISTED).expect(1, "FAILED")
    again = project.shell(ran.report["cases"][0]["rerun"]).expect(1)
    assert again.output == ran.output.partition("index.html.\n")[2]


@pytest.mark.parametrize("command", ["replay r/scenarios/*", "run --scenarios=r/scenarios"])
def test_a_report_never_deletes_a_scenario_that_is_to_run(project, command):
    project.shell("kvconform run --impl=kvconform.faults:never-hits --clause=REUSE-3 -x --report=r")
    (path,) = project.folder.glob("r/scenarios/*")
    file = path.relative_to(project.folder)
    project.shell(f"kvconform {command} {LISTED} --report=r").expect(2, f"would delete {file}")
    assert (project.folder / file).exists()


@pytest.mark.parametrize(
    "content", ["", "{", "[]", '{"version": 1, "steps": [{"op": "dance"}]}'], ids=repr
)
def test_a_malformed_file_stops_every_file(project, content):
    project.write("bad.json", content)
    ran = project.command("replay", project.scenario(), "bad.json", LISTED).expect(2, "bad.json")
    assert ran.outcomes == []


@pytest.mark.parametrize("path", ["absent.json", "."])
def test_a_path_that_is_no_file(project, path):
    project.command("replay", path).expect(2, f"error: {path}")


def test_a_scenario_that_names_a_retired_clause_still_runs(project):
    project.command("replay", project.scenario(clauses=["TRAIT-1", "KV-1"])).expect(0)
