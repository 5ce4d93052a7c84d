"""Runs one case in this process."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from kvconform.cases.llm_args.parser import Parser, ParserCase
from kvconform.driver.config import Config, Subject
from kvconform.driver.errors import NoRoom, NoVerdict, Unsupported, Violation
from kvconform.driver.threads import thread_errors
from kvconform.results import CaseResult, Notes
from kvconform.scenario.format import scenario_of
from kvconform.sim.case import Case
from kvconform.sim.loop import Failure, Loop
from kvconform.sim.sim import Sim, simulating

_MOST_VIOLATIONS = 300


def run_case(case: Case, subject: Subject, notes: Notes | None = None) -> CaseResult:
    notes = notes or Notes()
    with thread_errors() as errors:
        result = _outcome(case, subject, notes)
    for error in errors:
        result = _with_thread_error(result, error, notes)
    return replace(
        result,
        findings=(*result.findings, *notes.advisories),
        symptoms=tuple(notes.symptoms) if result.outcome == "failed" else (),
        hits=notes.hits,
        allowances=notes.allowances,
        traits=notes.traits,
    )


def symptoms_of(case: Case, subject: Subject) -> list[str]:
    """Runs a case that has failed again, and goes on past its violations, to see what they hide.

    The manager may be in any state by then, so an error of the suite only ends the search.
    """
    notes = Notes(violations_to_pass=_MOST_VIOLATIONS)
    run_case(case, subject, notes)
    return notes.symptoms


def _with_thread_error(
    result: CaseResult, error: Violation | NoVerdict, notes: Notes
) -> CaseResult:
    if isinstance(error, NoVerdict):
        return replace(result, outcome="error", reason=str(error), findings=())
    notes.add_symptom(error.found_as, error.gist)
    if result.outcome != "failed":
        return replace(result, outcome="failed", reason="", findings=(error.finding,))
    first = result.findings[0]
    if first.message == error.finding.message:
        return result
    details = {"also": error.finding.message} | first.details
    return replace(result, findings=(replace(first, details=details),))


def _outcome(case: Case, subject: Subject, notes: Notes) -> CaseResult:
    result = CaseResult(case.id, case.clauses, case.profile, "passed")
    subject = subject if case.seed is None else replace(subject, seed=case.seed)
    subject = case.redeclare(subject) if case.redeclare else subject
    try:
        case = case.fit(subject.declaration) if case.fit else case
        _require_declared(case, subject)
        if isinstance(case, ParserCase):
            case.script(Parser(subject, notes))
        else:
            _run_script(case, subject, notes)
        if notes.cut_short:
            result = replace(result, outcome="cut_short", reason=notes.cut_short)
        elif notes.advisories:
            result = replace(result, outcome="advisory")
    except Failure as failure:
        # It may come from a manager that the suite has made for itself, which has other notes.
        notes.add_symptom(failure.violation.found_as, failure.violation.gist)
        result = replace(result, scenario=scenario_of(failure), timeline=failure.timeline)
        finding = failure.violation.finding
        details = finding.details | ({"conditions": case.conditions} if case.conditions else {})
        result = replace(result, outcome="failed", findings=(replace(finding, details=details),))
    except Violation as violation:
        notes.add_symptom(violation.found_as, violation.gist)
        result = replace(result, outcome="failed", findings=(violation.finding,))
    except Unsupported as why:
        result = replace(result, outcome="unsupported", reason=str(why))
    except NoVerdict as why:
        result = replace(result, outcome="error", reason=str(why))
    except Exception:
        reason = f"a fault of the suite:\n{traceback.format_exc()}"
        result = replace(result, outcome="error", reason=reason)
    return result


def _run_script(case: Case, subject: Subject, notes: Notes) -> None:
    """Run the case's script, in a larger pool if the manager needs one.

    A manager with `spare_pages` gets the spare pages of one request, and then of more requests
    until the script has room. If the entries of a store have several blocks, the pool is that many
    times as large.
    """
    with _begin(case, case.config, subject, notes) as sim:
        for_store = (
            sim.driver.room * (sim.entry_tokens // sim.block - 1) if case.config.store else 0
        )
        fitted = case.config.for_pools_of(sim.driver.room)
        if case.has_fixed_pool or not (sim.spare_pages or for_store or fitted != case.config):
            return case.script(sim)
    more = dict.fromkeys(for_store + n * sim.spare_pages for n in (1, 3, 16, 512))
    configs = list(map(fitted.with_more_pages, more))
    for config in configs[:-1]:
        with suppress(NoRoom), _begin(case, config, subject, notes) as sim:
            return case.script(sim)
    with _begin(case, configs[-1], subject, notes) as sim:
        return case.script(sim)


@contextmanager
def _begin(case: Case, config: Config, subject: Subject, notes: Notes) -> Iterator[Sim]:
    with simulating(Loop(subject, notes), config, make=case.sim) as sim:
        sim.chunk, notes.traits = case.chunk, asdict(sim.driver.settings.traits)
        if lacking := case.lacking_traits(notes.traits):
            raise Unsupported(f"needs the trait {lacking[0]}")
        yield sim


def _require_declared(case: Case, subject: Subject) -> None:
    declared = subject.declaration
    if missing := case.needs - set(declared.capabilities):
        raise Unsupported(f"needs {', '.join(sorted(capability.value for capability in missing))}")
    if declared.connector and not case.is_asked_for:
        if not (case.config.store or case.is_random):
            raise Unsupported(f"does not use {declared.connector}")
        if case.is_random and declared.has_threads:
            raise Unsupported("needs transfers that take the same steps in every run")
    sizes = None if isinstance(case, ParserCase) else declared.block_sizes
    if sizes is not None and case.config.block not in sizes:
        raise Unsupported(f"needs blocks of {case.config.block}")
