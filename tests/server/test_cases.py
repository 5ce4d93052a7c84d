"""The cases for a server pass on a sound one, and each can fail."""

import time
from dataclasses import replace
from itertools import count

import pytest
import serve
from engine import Engine
from paged_canary import PagedCanary

from kvconform.protocol import Request, Scope
from kvconform.server.catalog import catalog
from kvconform.spec import server as spec

USUAL = [case for case in catalog() if not case.is_thorough]
ONE_OF_EACH = {case.id.partition("[")[0]: case.id for case in reversed(USUAL)}


def test_kvref_passes_every_case(start, runner_for):
    run = runner_for(start())
    assert {run(case.id).outcome for case in USUAL} == {"passed"}


@pytest.mark.parametrize(
    ("family", "cache"),
    [
        ("gemma3", {"block_reuse_config": {"policy": "per_conversation"}}),
        ("lfm2", {"mamba_state_config": {"additional_snapshot_offsets_from_end": [0]}}),
    ],
)
def test_windows_and_states_pass_with_no_hit_required(start, runner_for, family, cache):
    run = runner_for(start(family=family, **cache))
    outcomes = {case.id: run(case.id).outcome for case in USUAL if case.is_quick}
    assert outcomes.pop("shared_prefix_is_reused") == "unsupported"
    assert set(outcomes.values()) == {"passed"}


def spoil_an_entry(monkeypatch):
    """A request reads its second position wrong once it has a hit, or follows another in a step.

    The entry is put back after each pass. Requests share it, so lasting errors could cancel out.
    """
    forward, sound_step = PagedCanary.forward, Engine._step
    seen, misled, batch = set(), set(), []

    def step(self):
        batch.clear()
        sound_step(self)

    def spoiled(self, request, tokens, span, adapter):
        if span.start > 1 and (batch or request not in seen):
            misled.add(request)
        seen.add(request)
        batch.append(request)
        if request not in misled or span.start <= 1:
            return forward(self, request, tokens, span, adapter)
        slot = self._slots(request, 4, 1, 2)
        entry = self.memory.read(4, 0, slot)
        self.memory.write(4, 0, slot, entry ^ 1)
        payload = forward(self, request, tokens, span, adapter)
        self.memory.write(4, 0, slot, entry)
        return payload

    monkeypatch.setattr(Engine, "_step", step)
    monkeypatch.setattr(PagedCanary, "forward", spoiled)


def misreport_hits(monkeypatch, change):
    usage = serve._usage

    def changed(jobs, prompt_tokens):
        cached = change(jobs[0].cached_tokens)
        return usage(jobs, prompt_tokens) | {"prompt_tokens_details": {"cached_tokens": cached}}

    monkeypatch.setattr(serve, "_usage", changed)


def ignore_salts(monkeypatch):
    monkeypatch.setattr(serve, "Scope", lambda adapter, salt: Scope(adapter))


def ignore_adapters(monkeypatch):
    def request(name, tokens, scope, **more):
        return Request(name, tokens, replace(scope, lora_id=None), **more)

    monkeypatch.setattr("engine.Request", request)


def leak_aborted_requests(monkeypatch):
    end = Engine._end

    def leak(self, job, reason, error=None):
        if job.is_aborted:
            del self._running[job.name]
        else:
            end(self, job, reason, error)

    monkeypatch.setattr(Engine, "_end", leak)


def end_preempted_requests(monkeypatch):
    monkeypatch.setattr(
        Engine,
        "_preempt_the_latest",
        lambda self: self._end([*self._running.values()][-1], "aborted"),
    )


def wrap_tables_round(monkeypatch):
    slots = PagedCanary._slots
    monkeypatch.setattr(PagedCanary, "_slots", lambda *span: slots(*span) % 64)


FAULTS = {
    "prompt_that_shares_nothing": ("SERVE-1", wrap_tables_round),
    "shared_prefix_is_reused": ("SERVE-5", lambda patch: misreport_hits(patch, lambda n: n // 2)),
    "hit_ends_where_prompts_differ": ("SERVE-4", lambda p: misreport_hits(p, lambda n: n + 1)),
    "salts_share_nothing": ("SERVE-6", ignore_salts),
    "salts_share_nothing_after_other_prompts": ("SERVE-6", ignore_salts),
    "adapters_share_nothing": ("SERVE-6", ignore_adapters),
    "adapters_share_nothing_once_the_second_is_in_use": ("SERVE-6", ignore_adapters),
    "adapters_share_nothing_after_other_prompts": ("SERVE-6", ignore_adapters),
    "replies_outgrow_the_pool": ("SERVE-2", end_preempted_requests),
    "many_requests_are_aborted": ("SERVE-3", leak_aborted_requests),
}
"""By story, a clause and a fault that violates it. Other stories must catch `spoil_an_entry`."""


def test_every_clause_has_a_fault():
    clauses = {"SERVE-1", *(clause for clause, _ in FAULTS.values())}
    assert clauses == {clause.id for clause in spec.SERVERS.clauses}


@pytest.mark.parametrize("story", FAULTS)
def test_story_catches_its_fault(start, runner_for, monkeypatch, story):
    clause, plant = FAULTS[story]
    run = runner_for(start(), patience=2)
    plant(monkeypatch)
    result = run(ONE_OF_EACH[story])
    assert clause in result.symptoms, result


def test_other_stories_notice_one_wrong_entry(start, runner_for, monkeypatch):
    run = runner_for(start(host_cache_size=2**20))
    spoil_an_entry(monkeypatch)

    def is_noticed(name):
        # Timing decides whether requests share a step, and whether an aborted one leaves a hit.
        return any("SERVE-1" in run(name).symptoms for _ in range(5))

    names = [name for story, name in ONE_OF_EACH.items() if story not in FAULTS]
    assert [name for name in names if not is_noticed(name)] == []


def test_a_failure_is_shrunk_and_names_the_position_and_the_sharer(start, runner_for, monkeypatch):
    run = runner_for(start())
    spoil_an_entry(monkeypatch)
    result = run("fork_at_every_position[order=falling]", "shrink")
    (finding,) = result.findings
    assert [request["name"] for request in result.scenario["requests"]] == ["first", "fork-71"]
    assert finding.details["request"] == "fork-71, a prompt of 73 tokens with 71 cached"
    assert finding.details["token"].startswith("0 of the reply")
    assert "position 1 of a full attention layer" in finding.details["read"]
    assert finding.details["shares"] == "71 tokens with first"
    assert finding.details["came again"] == "in 5 of 5 replays of its 2 requests"


def test_later_cases_are_cut_short_once_the_server_has_stopped(start, runner_for, monkeypatch):
    run = runner_for(start(), patience=0.5)
    monkeypatch.setattr(Engine, "submit", lambda self, job: None)
    first, second = run("prompt_of_full_size"), run("long_reply_is_read_again")
    assert first.findings[0].message == "cold never ends"
    assert first.symptoms == ("SERVE-2", "SERVE-2 (the server has stopped)")
    assert second.outcome == "cut_short"
    assert "prompt_of_full_size" in second.reason


@pytest.mark.parametrize(("turned_away", "outcome"), [(2, "passed"), (10**6, "failed")])
def test_a_busy_server_is_asked_again(start, runner_for, monkeypatch, turned_away, outcome):
    run, post, tries = runner_for(start(), patience=2), serve.Handler.do_POST, count(1)

    def busy(self):
        if next(tries) > turned_away:
            return post(self)
        self.rfile.read(int(self.headers["Content-Length"]))
        return self._send(429, {"error": "busy"})

    monkeypatch.setattr(serve.Handler, "do_POST", busy)
    assert run("prompts_arrive_together[prompts=same]").outcome == outcome


def test_without_aborts_their_cases_are_unsupported(start, runner_for):
    run = runner_for(start(), aborts="no")
    assert run("many_requests_are_aborted").reason == "needs aborts"
    assert run("random_load[clients=3,round=0]").outcome == "passed"


def test_a_hit_may_come_a_moment_late(start, runner_for, monkeypatch):
    run, last_reply = runner_for(start()), [0.0]

    def lagging(hit):
        is_early = time.monotonic() - last_reply[0] < 0.2
        last_reply[0] = time.monotonic()
        return 0 if is_early else hit

    misreport_hits(monkeypatch, lagging)
    assert run("prompt_of_full_size").outcome == "passed"


@pytest.mark.parametrize("block", [1, 16])
def test_a_server_may_always_compute_one_shared_token_again(start, runner_for, monkeypatch, block):
    """A server with a draft model does, as the draft's KV depends on the next token too."""
    misreport_hits(monkeypatch, lambda hit: max(0, hit - 1) // block * block)
    assert runner_for(start())("shared_prefix_is_reused").outcome == "passed"


def test_streams_that_all_break_fail_their_cases(start, runner_for, monkeypatch):
    monkeypatch.setattr(serve.Handler, "_stream", lambda self, *_: self._send(500, {}))
    result = runner_for(start())("repeated_prompt[api=chat,form=streamed]")
    assert result.symptoms == ("SERVE-2",)


def test_a_reply_without_end_is_cut_off(start, runner_for, monkeypatch):
    run = runner_for(start())

    def for_ever(self, jobs, prompt_tokens):
        self._begin(200, "text/event-stream")
        while True:
            self._event('{"choices": [{"text": "more"}]}')

    monkeypatch.setattr(serve.Handler, "_stream", for_ever)
    assert run("repeated_prompt[api=completions,form=streamed]").outcome == "failed"
