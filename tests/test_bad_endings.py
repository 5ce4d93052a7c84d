"""Failures that no call returns: a thread's exception, and a bad end after the last case."""

import json

import pytest

from kvconform.gate.baseline import write_baseline
from kvconform.gate.expectations import baseline_of
from kvconform.report.files import read_report

IN_A_THREAD = """
def computed(self, granted):
    import threading
    thread = threading.Thread(target=lambda: {})
    thread.start()
    thread.join()
    super().computed(granted)
"""
THREAD_WHILE_LOADING = """
import threading
thread = threading.Thread(target=int, args="x")
thread.start()
thread.join()
"""
LATE_THREAD = """
import threading
def fail_late():
    threading.main_thread().join()
    raise ValueError("too late")
threading.Thread(target=fail_late).start()
"""


def test_a_thread_that_raises_fails_its_case(project, core_cases):
    project.adapter(IN_A_THREAD.format("{}['lost page']"))
    ran = project.command("run", "--impl=mine", *core_cases(1))
    ran.expect(1, "FAILED CALL-1", "a thread raised KeyError: 'lost page'", "mine.py:")


def test_a_thread_that_raises_behind_the_pipe_fails_its_case(project, core_cases):
    project.adapter(IN_A_THREAD.format("sys.exit('lost page')"))
    pipe = "--impl=process", "--impl-option=command=kvconform serve --impl=mine"
    ran = project.command("run", *pipe, *core_cases(1))
    assert (ran.status, "SystemExit: lost page" in ran.output) == (1, True)


def test_a_thread_may_exit(project, core_cases):
    project.adapter(IN_A_THREAD.format("sys.exit()"))
    project.command("run", "--impl=mine", *core_cases(1)).expect(0)


@pytest.mark.parametrize(
    ("then", "phrase"),
    [
        ("import atexit; atexit.register(os.abort)", "killed by signal 6"),
        (LATE_THREAD, "ValueError: too late"),
        (THREAD_WHILE_LOADING, "a thread raised ValueError"),
    ],
    ids=["crash at exit", "thread at exit", "thread while loading"],
)
def test_a_failure_outside_any_case_fails_the_run(project, core_cases, then, phrase):
    project.adapter(then=then)
    ran = project.command("run", "--impl=mine", *core_cases(1))
    assert (ran.status, ran.outcomes) == (1, ["passed", "failed"])
    assert ran.report["cases"][1]["id"] == "outside_any_case"
    assert phrase in ran.output


def test_a_bad_end_survives_a_merge_and_hides_no_other_when_listed(project, core_cases):
    project.adapter(then="import atexit; atexit.register(os._exit, 23)")
    shards = "for n in 1 2; do kvconform run --impl=mine {} --shard=$n/2 --report=$n; done"
    project.shell(shards.format(" ".join(f"'{case}'" for case in core_cases(2))))
    project.write("baseline.json", '{"version": 1, "known_failures": []}')
    merged = project.command("merge", "1", "2", "--baseline=baseline.json")
    merged.expect(1, "exited with status 23")
    assert merged.outcomes == ["passed", "passed", "failed"]

    path = project.folder / "baseline.json"
    write_baseline(baseline_of(read_report(project.report_folder), None), path)
    assert json.loads(path.read_text())["known_failures"][0]["case"] == "outside_any_case"
    project.command("merge", "1", "2", "--baseline=baseline.json").expect(0, "1 known failure")

    project.adapter(then=f"import atexit; atexit.register(os._exit, 23)\n{THREAD_WHILE_LOADING}")
    again = project.command("run", "--impl=mine", "--baseline=baseline.json", *core_cases(1))
    again.expect(1, "new symptoms: CALL-1 (a thread raised ValueError")
