"""How the `config` cases treat a parser. tests/test_faults.py shows that each clause can fail."""

from types import SimpleNamespace

import pytest
from packaging.version import Version

from kvconform.adapters.kvref import kvconform_implementation
from kvconform.cases.llm_args import config_cases
from kvconform.driver.config import Subject
from kvconform.faults import FAULTS
from kvconform.llm_args.operator.releases import SPANS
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


def names_in(value, path):
    """Yield each key at or below `path`, and each `key=value`, as releases.yaml writes them."""
    yield path
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from names_in(inner, f"{path}.{key}")
    else:
        yield f"{path}={value}"


def parse_as_1_4_0rc1(llm_args):
    for name in names_in(llm_args.get("kv_cache_config"), "kv_cache_config"):
        if name in SPANS and SPANS[name].first > Version("1.4.0rc1"):
            raise ValueError(f"{name} is unknown")
    return kvconform_implementation.parse(llm_args)


def test_parser_of_an_older_release_is_asked_for_no_newer_key():
    asked = [case for case in CASES if case.needs == {Capability.CONFIG}]
    assert [case for case in CASES if case.profile == "config"] == asked
    assert {result.outcome for result in results(asked, parse=parse_as_1_4_0rc1)} == {"passed"}


def test_parser_may_leave_the_aliases_out_of_its_values():
    def parse(llm_args):
        parsed = kvconform_implementation.parse(llm_args)
        del parsed.values["kv_cache_config"]["secondary_offload_min_priority"]
        del parsed.values["kv_cache_config"]["mamba_state_config"]["enable_branch_snapshot"]
        return parsed

    assert {result.outcome for result in results(CASES, parse=parse)} == {"passed"}


FAULT_BY_SCRIPT = {
    "value_is_derived": "newer-names-stay-unset",
    "upstream_warning_is_given": "parser-never-warns",
    "idle_setting_is_named": "idle-settings-pass-in-silence",
}


@pytest.mark.parametrize("case", [case for case in CASES if case.profile != "config"], ids=str)
def test_case_of_a_newer_key_catches_a_fault(case):
    fault = FAULTS[FAULT_BY_SCRIPT.get(case.id.partition("[")[0], "newer-settings-are-ignored")]
    (result,) = results([case], parse=fault.parse)
    assert result.outcome in ("failed", "advisory")
    assert {finding.clause for finding in result.findings} <= set(case.clauses)
