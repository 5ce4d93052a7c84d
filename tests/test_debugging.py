"""A maintainer's day: tracebacks, prints, the debugger, coverage, own scenarios and comparing."""

import json
import re
import shutil

import pytest

from kvconform.faults import FAULTS

SMALL = "--case='prefill_then_decode[block=4,chunk=whole,edge=0]'"
RAISES = """
    def admit(self, request):
        return self.look_up(len(request.tokens))

    def look_up(self, length):
        assert length < 0
"""


def test_an_exception_shows_the_backends_frames_in_every_view(project):
    project.adapter(RAISES)
    ran = project.shell(f"kvconform run --impl=mine {SMALL} --report=r")
    ran.expect(1, "admit raised AssertionError: assert length < 0")
    views = "report.json", "index.html", "junit.xml", "summary.md"
    for text in ran.output, *((project.folder / "r" / name).read_text() for name in views):
        assert "in admit" in text
        assert "in look_up" in text
        assert "in guarded" not in text


@pytest.mark.parametrize(("flag", "is_shown"), [("", False), ("-s", True), ("-n 0", True)])
def test_prints_of_a_passing_case_are_shown_if_asked_for(project, flag, is_shown):
    project.adapter("def close(self): print('goodbye')")
    ran = project.shell(f"kvconform run --impl=mine {SMALL} {flag}").expect(0)
    assert ("goodbye" in ran.output) is is_shown


def test_a_failure_shows_what_its_own_case_printed_and_no_more(project):
    project.adapter(
        "def admit(self, request): print('admitting', flush=True); raise KeyError",
        then="print('loading', flush=True)",
    )
    ran = project.command("run", "--impl=mine", SMALL.replace("'", "")).expect(1)
    [case] = ran.report["cases"]
    assert set(case["output"].splitlines()) == {"admitting"}


@pytest.mark.parametrize("flag", ["", "-n 0"])
def test_breakpoint_stops_in_the_manager(project, flag):
    project.adapter("""
        def close(self):
            secret = 6 * 7
            breakpoint()
            del secret
    """)
    ran = project.shell(f"printf 'p secret\\nc\\n' | kvconform run --impl=mine {SMALL} {flag}")
    ran.expect(0, "(Pdb) 42")


def test_pdb_stops_where_the_backend_raised_and_quitting_gives_no_verdict(project):
    project.adapter(RAISES)
    commands = "p ('at', length, manager is self)\\nq\\n"
    ran = project.shell(f'printf "{commands}" | kvconform run --impl=mine {SMALL} --pdb')
    ran.expect(2, "look_up()", ", True)", "interrupted")


def test_pdb_stops_in_the_call_that_gave_a_wrong_hit(project):
    case = FAULTS["never-hits"].case
    run = f"kvconform run --impl=kvconform.faults:never-hits --case='{case}' --pdb"
    ran = project.shell(f"printf 'p type(manager).__name__\\nc\\n' | {run}")
    ran.expect(1, "REUSE-3", f"(Pdb) '{FAULTS['never-hits'].manager.__name__}'")
    assert ")admit()" in ran.output or ")probe()" in ran.output


@pytest.mark.parametrize("workers", ["0", "2"])
def test_cov_names_the_lines_that_no_case_reached(project, core_cases, workers):
    project.adapter("def never(self):\n    return 'called'")
    line = (project.folder / "mine.py").read_text().splitlines().index(
        "        return 'called'"
    ) + 1
    ran = project.command("run", "--impl=mine", "--cov=mine", "-n", workers, *core_cases(4))
    assert ran.expect(0, f"mine.py: not {line}\n").report["coverage"]["mine.py"]["missed"] == 1


def test_cov_of_a_module_imports_its_package_once(project, core_cases):
    once = "import builtins; assert not hasattr(builtins, 'seen'); builtins.seen = True"
    project.write("mine/__init__.py", once)
    project.write("mine/other.py", "print('never imported')")
    project.adapter(path="mine/kvconform_adapter.py")
    ran = project.command("run", "--impl=mine", "--cov=mine.kvconform_adapter", *core_cases(1))
    assert list(ran.expect(0).report["coverage"]) == ["mine/kvconform_adapter.py"]


def test_own_scenarios_join_the_run_and_its_baseline(project):
    project.scenario("mine/good.json")
    probe = {"op": "probe", "tokens": [1], "expect": {"matched": 1}}
    project.scenario("mine/more/bad.json", steps=[probe])
    entry = {"case": "scenario[mine/more/bad.json]", "clause": "REUSE-3"}
    project.write("known.json", json.dumps({"version": 1, "known_failures": [entry]}))
    arguments = "--impl-option=memory=listed", "--scenarios=mine/", "-kscenario or s28-parity-base"
    ran = project.command("run", *arguments, "--require=tiers").expect(1)
    assert ran.outcomes == ["passed", "passed", "failed"]
    project.shell(ran.report["cases"][-1]["rerun"]).expect(1, "kvconform replay mine/more/bad.json")
    ran = project.command("run", *arguments, "--impl=kvref", "--baseline=known.json").expect(0)
    assert ran.outcomes == ["passed", "passed", "known_failure"]


def test_compare_fails_only_if_a_case_got_worse(project):
    case = FAULTS["K7"].case
    for name in "unbroken", "K7":
        project.command("run", f"--impl=kvconform.faults:{name}", f"--case={case}")
        shutil.move(project.report_folder, project.folder / name)
    project.shell("kvconform compare unbroken K7").expect(1, "Worse: 1", "passed -> failed", case)
    project.shell("kvconform compare K7 unbroken/report.json").expect(0, "Better: 1", case)
    project.shell("kvconform compare K7 K7").expect(0, "No case has changed")
    project.shell("kvconform compare K7 nowhere").expect(2, "nowhere: No such file")


def test_pdb_on_a_random_case_stops_in_the_lookup_of_its_shrunk_scenario(project):
    case = "random_walks[about=reuse,block=4]"
    run = f"kvconform run --impl=kvconform.faults:never-hits --case='{case}' --pdb"
    ran = project.shell(f"printf 'p request.id, len(request.tokens) - 1\\nc\\n' | {run}").expect(1)
    name, length = re.search(r"request: (\w+), looking up its first (\d+)", ran.output).groups()
    assert f"(Pdb) ('{name}', {length})" in ran.output
