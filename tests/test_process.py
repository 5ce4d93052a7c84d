"""A manager behind a pipe fares as it does in process, and a bad program costs one case."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from kvconform.catalog import catalog
from kvconform.driver.config import Subject
from kvconform.driver.declarations import declaration_of
from kvconform.faults import FAULTS, VARIANTS
from kvconform.gate.subjects import load_subject
from kvconform.process.client import Implementation
from kvconform.process.messages import TO_PROGRAM, TO_SUITE
from kvconform.process.program import Program
from kvconform.runner import run_case

ROOT = Path(__file__).parent.parent
CASES = {case.id: case for case in catalog()}
SERVE = f"{shlex.quote(sys.executable)} -m kvconform serve"

ANY_FAULT = """
import dataclasses
from kvconform import faults

def declare(options):
    global chosen
    chosen = getattr(faults, options["fault"])
    return chosen.declare({})

def create(setup):
    return chosen.create(dataclasses.replace(setup, options={}))

def parse(llm_args):
    return chosen.parse(llm_args)

import sys
kvconform_implementation = sys.modules[__name__]
"""

MISBEHAVES = """
import os, signal, subprocess, sys, time

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
served = subprocess.Popen(
    [sys.executable, "-m", "kvconform", "serve", "--impl=kvconform.faults:unbroken"],
    stdin=subprocess.PIPE, stdout=subprocess.PIPE,
)
print(os.getpid(), served.pid, file=open("pids", "a"))
for line in sys.stdin.buffer:
    if b'"create"' in line:
        print(file=open("managers", "a"))
    if b'"admit"' in line and len(open("managers").read()) == 2:
        print("last words", file=sys.stderr, flush=True)
        {statement}
        sys.stdout.flush()
    served.stdin.write(line)
    served.stdin.flush()
    os.write(1, served.stdout.readline())
"""


def outcome(case, subject):
    result = run_case(case, subject)
    return result.outcome, [finding.clause for finding in result.findings], result.hits


def test_every_fault_is_caught_alike(tmp_path, monkeypatch):
    (tmp_path / "any_fault.py").write_text(ANY_FAULT)
    monkeypatch.chdir(tmp_path)
    remote, differing = Implementation(), []
    for fault in (fault for fault in FAULTS.values() if CASES[fault.case].timeout_factor == 1):
        options = {"command": f"{SERVE} --impl=any_fault", "fault": fault.id}
        result = run_case(
            CASES[fault.case], Subject(remote, declaration_of(remote, options), options)
        )
        if [finding.clause for finding in result.findings] != [fault.clause]:
            differing.append((fault.id, result.reason or result.findings))
    assert differing == [], str(differing)


def test_every_call_crosses_the_pipe_in_the_form_of_the_schema(monkeypatch):
    schema = json.loads((ROOT / "schemas/process.schema.json").read_text())
    examples, results, asked = {}, {}, []

    def keep(line):
        if "call" in (message := json.loads(line)):
            examples[message["call"]] = message
            asked.append(message["call"])
        elif (call := asked.pop()) not in results or message.get("result"):
            results[call] = message.get("result")
        return line

    send, receive = Program.send, Program.receive
    monkeypatch.setattr(Program, "send", lambda self, line: send(self, keep(line)))
    monkeypatch.setattr(Program, "receive", lambda self: keep(receive(self)))
    firsts = {case.id.partition("[")[0]: case for case in reversed(CASES.values())}
    for name, words in (
        ("kvconform.faults:unbroken", "fork path weights revert suspend reset closing events"),
        ("kvconform.faults:unbroken", "one_rank images rejected_drafts counts field_follows"),
        ("kvconform.faults:unbroken", "load_never_ends"),
        ("kvconform.faults:loads-slowly", "damaged_entry"),
    ):
        local = VARIANTS[name.partition(":")[2]]
        remote = load_subject("process", [f"command={SERVE} --impl={name}"])
        for case in (firsts[n] for n in firsts if any(word in n for word in words.split())):
            assert outcome(case, remote) == outcome(case, Subject(local, local.declare({})))
    remote = load_subject("process", [f"command={SERVE} --impl=kvref"])
    assert outcome(firsts["two_requests_bring_up_one_prefix"], remote)[0] == "passed"
    assert {*TO_PROGRAM, *TO_SUITE} - examples.keys() == set()
    for call, message in examples.items():
        jsonschema.Draft202012Validator(schema).validate(message)
        of_result = {"$defs": schema["$defs"], "$ref": f"#/$defs/{call}_result"}
        jsonschema.Draft202012Validator(of_result).validate(results[call])


@pytest.mark.parametrize(
    ("statement", "clause", "phrase"),
    [
        ("os.abort()", "CALL-1", "ended during admit (Aborted)"),
        ("time.sleep(1000)", "CALL-1", "timed out after 4 s"),
        ("print('debug: admitting')", "CALL-2", "< debug: admitting"),
        ('print(\'{"id": 4, "result": "lots"}\')', "CALL-2", '"result": "lots"'),
        ('print(\'{"id": 4, "Error": "broken"}\')', "CALL-2", "no key 'Error'"),
        ("while True: os.write(1, b'x' * 2**16)", "CALL-2", "longer than 64 MiB"),
    ],
)
def test_a_bad_program_costs_one_case(project, core_cases, statement, clause, phrase):
    project.write("program.py", MISBEHAVES.format(statement=statement))
    command = f"--impl-option=command={sys.executable} program.py"
    timeout = "--timeout=4" if "sleep" in statement else "--timeout=60"
    ran = project.command("run", "--impl=process", command, timeout, *core_cases(2))
    ran.expect(1, f"FAILED {clause}", phrase, '"call":"admit"', "last words")
    assert ran.outcomes == ["passed", "failed"]
    assert project.survivors("pids") == []


@pytest.mark.parametrize(
    ("ending", "phrase"),
    [
        ("os.abort()", "ended badly at the end of its input (Aborted)"),
        ("time.sleep(1.5); print('x' * 2**17); sys.exit(23)", "(status 23)"),
        ("time.sleep(1000)", "still ran 5 s after the end of its input"),
    ],
    ids=["crash", "slow sanitizer", "hang"],
)
def test_a_program_that_ends_badly_fails_the_run(project, core_cases, ending, phrase):
    at_the_end = f"print('8 bytes leaked', file=sys.stderr, flush=True)\n{ending}\n"
    project.write("program.py", MISBEHAVES.format(statement="") + at_the_end)
    command = f"--impl-option=command={sys.executable} program.py"
    ran = project.command("run", "--impl=process", command, "--timeout=5", *core_cases(1))
    assert ran.expect(1, "FAILED CALL-1", phrase, "8 bytes leaked").outcomes == ["passed", "failed"]
    assert project.survivors("pids") == []


def test_null_stands_for_a_key_that_is_left_out(project, core_cases):
    answer = "served.stdout.readline()"
    with_nulls = f"{answer}.replace(b'{{', b'{{\"error\":null,\"kind\":null,', 1)"
    project.write("program.py", MISBEHAVES.format(statement="").replace(answer, with_nulls))
    command = f"--impl-option=command={sys.executable} program.py"
    project.command("run", "--impl=process", command, *core_cases(1)).expect(0)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ([], "needs --impl-option command=COMMAND"),
        (["--impl-option=command=./absent"], "Cannot start './absent'"),
        (["--impl-option=command=yes hello"], "Logs belong on standard error"),
        ([f"--impl-option=command={SERVE} --impl=absent"], "Cannot find 'absent'"),
    ],
)
def test_a_program_that_is_not_ready_gives_no_verdict(project, options, phrase):
    project.command("run", "--impl=process", *options).expect(2, phrase)


def test_the_example_in_cpp_passes(project, program):
    source, binary = ROOT / "examples/cpp/main.cpp", project.folder / "manager"
    subprocess.run(
        [program("g++"), "-std=c++17", "-Wall", "-Werror", source, "-o", binary], check=True
    )
    ran = project.command(
        "run", "--impl=process", f"--impl-option=command={binary}", "-knot thousand", "--shard=1/3"
    )
    assert ran.expect(0).outcomes.count("passed") > 150
