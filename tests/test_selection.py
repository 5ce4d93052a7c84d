"""`--clause`, `--case`, `--profile`, and other arguments that describe no run."""

import pytest

from kvconform.catalog import catalog
from kvconform.gate.arguments import Arguments
from kvconform.gate.baseline import Baseline
from kvconform.gate.selection import select


def selected(**filters):
    return list(select(Arguments("kvref", **filters)).cases)


def test_a_name_without_brackets_selects_every_variant():
    name = next(case.id for case in catalog() if "[" in case.id).partition("[")[0]
    variants = [case.id for case in catalog() if case.id.startswith(f"{name}[")]
    assert selected(cases=[name]) == variants


def test_cases_run_once_and_in_the_order_of_the_catalog():
    first, last = catalog()[0].id, catalog()[-1].id
    assert selected(cases=[last, first, last]) == [first, last]


def test_different_options_narrow_each_other():
    clause = catalog()[0].clauses[0]
    usual = (case for case in catalog() if not case.is_thorough)
    expected = [c.id for c in usual if clause in c.clauses and c.profile in ("core", "reuse")]
    assert selected(clauses=[clause], profiles=["core", "reuse"]) == expected


def test_k_takes_an_expression_over_ids_and_clauses():
    ids = selected(keyword="Prefill_Then and not (block=1, or block=4) or probe-2")
    usual = [case for case in catalog() if not case.is_thorough]
    small = "block=1,", "block=4"
    assert ids == [
        case.id
        for case in usual
        if ("prefill_then" in case.id and not any(size in case.id for size in small))
        or "PROBE-2" in case.clauses
    ]


def test_k_takes_a_number_whole():
    ids = selected(keyword="prefill_then and block=1")
    assert {name.partition("[")[2].partition(",")[0] for name in ids} == {"block=1"}


def test_list_prints_one_id_a_line_and_loads_nothing(project):
    ran = project.shell("kvconform run --impl=no_such_package --list --profile=core").expect(0)
    assert ran.output.splitlines() == selected(profiles=["core"])


def test_a_selection_that_matches_no_case(project, core_cases):
    project.command("run", "--profile=reuse", *core_cases(1)).expect(2, "No case matches")


def test_an_argument_that_is_not_utf8_is_refused_by_name(project):
    ran = project.shell(r"kvconform run --shard=1/900 --report=$'caf\xe9'")
    ran.expect(2, r"'--report=caf\udce9' is not valid UTF-8")


def test_an_unknown_case_gets_the_nearest_name(project):
    case = catalog()[0].id
    project.command("run", f"--case=x{case}").expect(2, f"The nearest is {case!r}")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--clause=call-1", "The nearest is 'CALL-1'"),
        ("--profile=resue", "The nearest is 'reuse'"),
        ("--impl-option=memory", "takes KEY=VALUE"),
        ("--timeout=nan", "--timeout must be above 0"),
        ("--seed=-1", "--seed must be from 0"),
        ("--seed=many", "Invalid value for '--seed'"),
        ("-n-1", "-n must be at least 0"),
        ("-ka b", "-k takes words joined by"),
        ("--scenarios=.", "has no .json file"),
        ("--colour", "No such option"),
    ],
)
def test_a_bad_argument(project, argument, message):
    project.command("run", argument).expect(2, message)


def test_thorough_cases_run_only_if_they_are_asked_for_or_in_the_baseline():
    rare = next(case.id for case in catalog() if case.is_thorough)
    assert rare not in selected()
    assert selected(thorough=True) == [case.id for case in catalog()]
    assert selected(cases=[rare]) == [rare]
    baseline = Baseline(version=1, known_failures=[{"case": rare, "clause": "KV-1"}])
    assert rare in select(Arguments("kvref"), baseline).cases


def test_quick_is_a_small_part_of_the_default_run():
    quick, default = select(Arguments("", quick=True)), select(Arguments(""))
    assert set(quick.cases) < set(default.cases)
    assert len(quick.cases) < len(default.cases) / 8
