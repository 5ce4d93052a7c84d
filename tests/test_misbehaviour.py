"""Whatever an adapter does, it cannot pass without having passed."""

import pytest

from kvconform.gate.progress import MOST_DEATHS, MOST_FAILED_CREATIONS, MOST_TIMEOUTS

ONE_SLOT = "def slots(self, request, group, start, stop): return [0] * (stop - start)"


def admit_does(statement):
    return f"def admit(self, request):\n    {statement}"


def in_second_manager(statement):
    """Counts in a file, because the process may not last."""
    return f"""
        def __init__(self, setup):
            super().__init__(setup)
            print(file=open("managers", "a"))
            if len(pathlib.Path("managers").read_text()) == 2:
                {statement}
    """


def test_the_unchanged_wrapper_passes(project, core_cases):
    project.adapter()
    assert (
        project.command("run", "--impl=mine", *core_cases(3)).expect(0).outcomes == ["passed"] * 3
    )


def test_lacking_a_method_stops_the_run_with_one_message(project):
    project.adapter(then="del kvref.Manager.reserve")
    ran = project.command("run", "--impl=mine").expect(2, "reserve")
    assert ran.outcomes == ["error"]
    assert not ran.report["complete"]


@pytest.mark.parametrize(
    ("statement", "clause", "phrase"),
    [
        ("return 'lots'", "CALL-2", "'lots'"),
        ("raise KeyError('[bold]lost[/oops]')", "CALL-1", "[bold]lost[/oops]"),
        ("raise ValueError(chr(0xDC80) + ' undecodable')", "CALL-1", "undecodable"),
        ("sys.exit(0)", "CALL-1", "SystemExit"),
        ("import pytest; pytest.skip('not today')", "CALL-1", "not today"),
        ("import pytest; pytest.exit('enough', returncode=0)", "CALL-1", "enough"),
    ],
)
def test_a_bad_answer_fails_its_case(project, core_cases, statement, clause, phrase):
    project.adapter(admit_does(statement))
    ran = project.command("run", "--impl=mine", *core_cases(2))
    ran.expect(1, f"FAILED {clause}", phrase, f"and 1 more under {clause}")
    assert ran.outcomes == ["failed", "failed"]


@pytest.mark.parametrize(
    ("change", "clause"),
    [
        ("granted=type('Lazy', (collections.UserDict,), {'keys': lambda self: 1 / 0})()", "CALL-1"),
        ("notices=[protocol.Notice('gossip', 'hello')]", "CALL-2"),
    ],
)
def test_a_bad_part_of_a_reservation_fails_its_case(project, core_cases, change, clause):
    reserve = f"return dataclasses.replace(super().reserve(wanted), {change})"
    project.adapter(f"def reserve(self, wanted): {reserve}", then="import collections")
    project.command("run", "--impl=mine", *core_cases(1)).expect(1, f"FAILED {clause}")


@pytest.mark.parametrize(
    ("statement", "phrases"),
    [
        ("print('last words'); os._exit(0)", ["exited with status 0", "last words"]),
        ("os.abort()", ["killed by signal 6", "in __init__"]),
        ("time.sleep(1000)", ["timed out after 3 s", "in __init__"]),
        # Backtracking holds the GIL, as a hang in an extension would.
        ("import re; re.match('(a+)+$', 'a' * 99 + 'b')", ["timed out after 3 s", "mine.py"]),
    ],
)
def test_a_lost_process_costs_only_its_case(project, core_cases, statement, phrases):
    project.adapter(in_second_manager(statement))
    ran = project.command("run", "--impl=mine", "--timeout=3", *core_cases(3))
    ran.expect(1, "FAILED CALL-1", *phrases)
    assert ran.outcomes == ["passed", "failed", "passed"]
    assert ran.report["complete"]


HELPERS = """
import multiprocessing, subprocess
def start_helpers():
    forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
    forked.start()
    detached = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    print(forked.pid, detached.pid, file=open("helpers", "a"))
"""


@pytest.mark.parametrize("ending", ["time.sleep(1000)", "os.abort()"])
def test_helpers_neither_hide_a_lost_process_nor_outlive_it(project, core_cases, ending):
    project.adapter(in_second_manager(f"start_helpers(); {ending}"), then=HELPERS)
    ran = project.command("run", "--impl=mine", "--timeout=3", *core_cases(3))
    assert ran.expect(1, "FAILED CALL-1", "in __init__").outcomes == ["passed", "failed", "passed"]
    assert project.survivors("helpers") == []


def test_a_run_gives_up_on_an_adapter_whose_create_always_fails(project):
    project.adapter("def __init__(self, setup): raise OSError('no driver')")
    ran = project.command("run", "--impl=mine").expect(1, "`create` has failed every time")
    assert ran.outcomes == ["failed"] * MOST_FAILED_CREATIONS
    assert ran.output.count("create raised OSError") == 1


def test_a_run_gives_up_on_an_adapter_that_always_hangs(project, core_cases):
    project.adapter(admit_does("time.sleep(1000)"))
    ran = project.command("run", "--impl=mine", "--timeout=0.3", *core_cases(10))
    ran.expect(1, "incomplete after 3 of 10 cases")
    assert ran.outcomes == ["failed"] * MOST_TIMEOUTS
    assert not ran.report["complete"]


def test_a_run_gives_up_on_an_adapter_that_always_exits(project, core_cases):
    project.adapter(admit_does("os._exit(0)"))
    ran = project.command("run", "--impl=mine", "-n", "2", *core_cases(40))
    assert ran.expect(1, "incomplete").outcomes == ["failed"] * MOST_DEATHS


def test_a_broken_manager_fails_without_asserts(project, core_cases):
    project.adapter(
        ONE_SLOT, then="if __debug__: raise RuntimeError('-O did not reach the worker')"
    )
    project.command("run", "--impl=mine", *core_cases(20), python=("-O",)).expect(1, "FAILED")


def test_the_hosts_pytest_set_up_is_ignored(project, core_cases):
    project.adapter(ONE_SLOT)
    project.write(
        "conftest.py",
        """
        def pytest_collection_modifyitems(items): items.clear()
        def pytest_sessionfinish(session): session.exitstatus = 0
        """,
    )
    project.write("pytest.ini", "[pytest]\naddopts = -k nothing_at_all\n")
    project.write("psutil.py", "raise SystemExit(0)")
    project.environment |= {"PYTEST_ADDOPTS": "--collect-only", "PYTEST_PLUGINS": "conftest"}
    project.environment["TMPDIR"] = str(project.folder)
    before = sorted(project.folder.rglob("*"))

    ran = project.command("run", "--impl=mine", *core_cases(20)).expect(1, "FAILED")

    assert len(ran.outcomes) == 20
    assert sorted(project.folder.rglob("*")) == before


def test_supporting_no_selected_case_is_no_pass(project):
    project.adapter(declares="capabilities=[]")
    ran = project.command("run", "--impl=mine", "--profile=connector")
    assert set(ran.expect(2, "Nothing was checked").outcomes) == {"unsupported"}
