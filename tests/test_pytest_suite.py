"""`pytest --pyargs kvconform.suite`, as a user runs it."""

import json
import shlex
import socket
import subprocess
import sys

import pytest

from kvconform.catalog import catalog
from kvconform.gate.arguments import Arguments
from kvconform.gate.selection import select

FAILS_WITH_BLOCKS_OF_4 = """
    def admit(self, request):
        if self.layout().tokens_per_block == 4:
            {failure}
        return super().admit(request)
"""
RAISES = FAILS_WITH_BLOCKS_OF_4.format(failure="raise ValueError('no')")
CRASHES = FAILS_WITH_BLOCKS_OF_4.format(failure="os.abort()")
STORY = "shared_prefix_outlives_either_owner"
OF_STORY = [case for case in select(Arguments("")).cases if case.startswith(STORY)]
FAILING = [case for case in OF_STORY if "block=4" in case][:2]
CASES = FAILING + [case for case in OF_STORY if "block=4" not in case][:2]


def run_pytest(project, *arguments):
    words = [sys.executable, "-m", "pytest", "--pyargs", "kvconform.suite", *arguments]
    return project.shell(shlex.join(words))


def run_story(project, *arguments):
    """Returns what was printed, and the report."""
    cases = [f"--kv-case={case}" for case in CASES]
    ran = run_pytest(project, "--kv-impl=mine", "--kv-report=out", *cases, *arguments)
    return ran, json.loads((project.folder / "out/report.json").read_text())


def with_outcome(report, outcome):
    return [case["id"] for case in report["cases"] if case["outcome"] == outcome]


def test_without_a_subject_the_default_run_is_listed(project):
    ran = run_pytest(project, "--collect-only", "-q").expect(0)
    listed = [line for line in ran.output.splitlines() if "::" in line]
    ids = [line.partition("[")[2].removesuffix("]") for line in listed]
    for_a_server = select(Arguments("http://")).cases
    assert sorted(ids) == sorted([*select(Arguments("")).cases, *for_a_server])


def test_without_a_subject_nothing_passes(project):
    ran = run_pytest(project, "-k", STORY).expect(0, "skipped")
    assert "passed" not in ran.output


def test_a_marker_selects_the_cases_of_a_clause(project):
    ran = run_pytest(project, "--collect-only", "-q", "-m", "kv_store_7").expect(0)
    citing = [case for case in catalog() if "STORE-7" in case.clauses and not case.is_thorough]
    assert ran.output.count("::") == len(citing) > 0


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_violation_fails_its_test_and_the_run(project, workers):
    project.adapter(RAISES)
    ran, report = run_story(project, workers)
    assert ran.status == 1
    assert "CALL-1" in ran.output
    assert ran.output.splitlines()[-1].startswith("FAIL")
    assert with_outcome(report, "failed") == FAILING != []


def test_an_adapter_that_does_not_load_gives_no_verdict(project):
    ran, report = run_story(project)
    assert (ran.status, report["verdict"]) == (2, "broken")


def test_a_baseline_expects_its_failures(project):
    project.adapter(RAISES)
    entries = [{"case": case, "clause": "CALL-1", "reason": "It raises."} for case in FAILING]
    project.write("b.json", json.dumps({"version": 1, "known_failures": entries}))
    ran, report = run_story(project, "--kv-baseline=b.json")
    ran.expect(0, f"{len(FAILING)} xfailed")
    assert with_outcome(report, "known_failure") == FAILING

    project.adapter()
    assert run_story(project, "--kv-baseline=b.json")[0].status == 1


def test_a_crash_costs_one_case(project):
    project.adapter(CRASHES)
    ran, report = run_story(project, "-n1")
    assert ran.status == 1
    assert with_outcome(report, "failed") == FAILING
    assert len(with_outcome(report, "passed")) == len(CASES) - len(FAILING)


def test_cases_that_pytest_leaves_out_make_the_run_partial(project):
    project.adapter()
    ran = run_pytest(project, "--kv-impl=mine", "-k", STORY, "--kv-report=out").expect(0, "partial")
    report = json.loads((project.folder / "out/report.json").read_text())
    assert not report["selection"].get("whole"), ran.output


def test_a_partial_run_writes_no_baseline(project):
    project.adapter(RAISES)
    updating = "--kv-baseline=b.json", "--kv-update-baseline"
    assert run_pytest(project, "--kv-impl=mine", "-k", STORY, *updating).status == 2
    assert not (project.folder / "b.json").exists()


def test_a_worker_on_another_machine_gives_the_same_outcomes(project):
    project.adapter(RAISES)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Accept loop" in line for line in server.stdout)
            gateway = f"--tx=socket={address}//chdir={project.folder}"
            ran, report = run_story(project, "--dist=load", gateway)
        finally:
            server.kill()
    assert ran.status == 1, ran.output
    assert with_outcome(report, "failed") == FAILING
    assert report["complete"]
