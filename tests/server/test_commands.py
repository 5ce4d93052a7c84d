"""A server has baselines, reports and scenarios like any other subject."""

import json
import re
import sys
from pathlib import Path

import jsonschema
import serve
from engine import Engine

ROOT = Path(__file__).parents[2]
FAULTY = "kvconform.faults:table-grows-only-once"
FAILING = "--case=long_reply_is_read_again"


def test_a_failure_is_reported_and_its_scenario_replays(project, start):
    faulty, sound = start(FAULTY), start()
    ran = project.command("run", f"--impl={faulty}", FAILING).expect(1, "FAILED SERVE-1")
    (case,) = ran.report["cases"]
    document = json.loads((project.report_folder / case["scenario"]).read_text())
    schemas = ROOT / "schemas"
    jsonschema.validate(document, json.loads((schemas / "server_scenario.schema.json").read_text()))
    jsonschema.validate(ran.report, json.loads((schemas / "report.schema.json").read_text()))
    assert "SERVE-1" in (project.report_folder / "index.html").read_text()

    project.write("found.json", json.dumps(document))
    project.command("replay", "found.json", f"--impl={faulty}").expect(1, "in 5 of 5 replays")
    project.command("replay", "found.json", f"--impl={sound}").expect(0)
    project.command("replay", "found.json").expect(2, "for a server")
    project.command("replay", project.scenario(), f"--impl={sound}").expect(2, "on a manager")


def test_a_baseline_follows_its_server_to_another_port_and_misses_a_lost_feature(project, start):
    project.command("run", f"--impl={start()}", "--baseline=b.json", "--update-baseline").expect(0)
    again = ["--baseline=b.json", "--case=prompt_of_full_size"]
    project.command("run", f"--impl={start()}", *again).expect(0)
    without = start(enable_block_reuse=False)
    project.command("run", f"--impl={without}", *again).expect(1, "reuse is no longer declared")
    project.command("run", f"--impl={start(family='gemma3')}", *again).expect(2, "llama canary")


def test_a_required_profile_fails_a_server_that_lacks_it(project, start, monkeypatch):
    monkeypatch.setattr(serve, "ADAPTERS", {"canary": None})
    options = ["--require=server_lora", "-k", "adapters_share or prompt_of_full_size"]
    project.command("run", f"--impl={start()}", *options).expect(1, "needs lora")


def test_fuzzing_and_pytest_take_an_address(project, start):
    address = start()
    ran = project.command("run", f"--impl={address}", "--fuzz=1", "--case=exploration").expect(0)
    assert ran.outcomes == ["passed"] * 4
    line = f"pytest -q --pyargs kvconform.suite --kv-impl={address} -m kv_serve_5"
    project.shell(f"{sys.executable} -m {line}").expect(0, "1 passed")


def test_a_server_that_stops_in_calibration_fails_and_no_case_is_blamed(
    project, start, monkeypatch
):
    def fail_on_a_hit(self, job, span, payload):
        assert job.generated or span.start < 300 or job.cached_tokens is not None
        advance(self, job, span, payload)

    advance = Engine._advance
    monkeypatch.setattr(Engine, "_advance", fail_on_a_hit)
    ran = project.command("run", f"--impl={start()}", FAILING, "--timeout=1")
    ran.expect(1, "stopped during the rest of calibration")
    assert ran.outcomes == ["cut_short", "failed"]


def test_a_password_in_the_address_reaches_no_report(project):
    ran = project.command("run", "--impl=http://me:hunter2@127.0.0.1:1/?key=hunter2")
    ran.expect(2, "KVCONFORM_API_KEY")
    files = [path.read_text() for path in project.report_folder.iterdir()]
    assert not any("hunter2" in text for text in [ran.output, *files])


def test_what_makes_no_sense_for_a_server_is_refused(project):
    project.command("run", "--impl=http://127.0.0.1:1", "-n2").expect(2, "one at a time")
    project.shell("kvconform traits --impl=http://127.0.0.1:1").expect(2, "needs an adapter")
    project.command("run", "--impl=127.0.0.1:1", "--quick").expect(2, "http://127.0.0.1:1")


def test_the_manual_s_scenario_passes(project, start):
    (text,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/servers.md").read_text(), re.DOTALL)
    project.write("story.json", text)
    project.command("replay", "story.json", f"--impl={start()}").expect(0)
