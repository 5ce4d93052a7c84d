"""How the `config` cases treat a parser. tests/test_faults.py shows that each clause can fail."""

from types import SimpleNamespace

import pytest

from kvconform.adapters.kvref import kvconform_implementation
from kvconform.cases.llm_args import config_cases
from kvconform.driver.config import Subject
from kvconform.protocol import Capability, Declaration, Parsed
from kvconform.runner import run_case

CASES = list(config_cases())


def results(cases, **methods):
    declared = Declaration("mine", "1", set(Capability), block_sizes={16})
    return [run_case(case, Subject(SimpleNamespace(**methods), declared)) for case in cases]


def test_reference_passes_with_no_manager_and_any_block_size():
    found = results(CASES, parse=kvconform_implementation.parse)
    assert [result for result in found if result.outcome != "passed"] == []


def test_declaring_config_without_a_parser_gives_no_verdict():
    (result,) = results(CASES[:1])
    assert result.outcome == "error"
    assert "no method parse" in result.reason


@pytest.mark.parametrize(
    ("parse", "clause"),
    [
        (lambda llm_args: llm_args["absent"], "CALL-1"),
        (lambda llm_args: llm_args, "CALL-2"),
        (lambda llm_args: Parsed({}, "one warning"), "CALL-2"),
        (lambda llm_args: Parsed({}), "CONFIG-1"),
        (lambda llm_args: int("refuses everything"), "CONFIG-1"),
    ],
)
def test_misbehaving_parser_fails(parse, clause):
    (result,) = results(CASES[:1], parse=parse)
    assert (result.outcome, result.findings[0].clause) == ("failed", clause)


def test_parser_of_an_older_release_is_asked_for_no_newer_key():
    asked = [case for case in CASES if case.needs == {Capability.CONFIG}]
    assert [case for case in CASES if case.profile == "config"] == asked
    assert not any("drop_extended_turns" in case.id for case in asked)
