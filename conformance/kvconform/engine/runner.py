"""Runs one case on one implementation, in this process."""

import traceback
from dataclasses import asdict, replace

from kvconform.engine.case import Case
from kvconform.engine.errors import NoVerdict, Unsupported, Violation
from kvconform.engine.parser import Parser, ParserCase
from kvconform.engine.sim import Sim
from kvconform.engine.subject import Subject
from kvconform.results import CaseResult, Finding, Outcome


def run_case(case: Case, subject: Subject) -> CaseResult:
    sim = None
    advisories: list[Finding] = []
    outcome: Outcome
    violated: list[Finding] = []
    reason, scenario, timeline = "", None, None
    subject = subject if case.seed is None else replace(subject, seed=case.seed)
    try:
        _require_declared(case, subject)
        if isinstance(case, ParserCase):
            case.script(Parser(subject, advisories))
        else:
            sim = Sim(subject, case.config, chunk=case.chunk)
            advisories = sim.advisories
            with sim:
                _require_traits(case, sim)
                case.script(sim)
        outcome = "advisory" if advisories else "passed"
    except Violation as violation:
        outcome, violated, scenario = "failed", [violation.finding], violation.scenario
        timeline = violation.timeline
    except Unsupported as why:
        outcome, reason = "unsupported", str(why)
    except NoVerdict as why:
        outcome, reason = "error", str(why)
    except Exception:
        outcome, reason = "error", f"a fault of the suite:\n{traceback.format_exc()}"
    findings = (*violated, *advisories)
    traits = asdict(sim.settings.traits) if sim else None
    return CaseResult(
        case.id, case.clauses, case.profile, outcome, findings, reason, traits, scenario, timeline
    )


def _require_declared(case: Case, subject: Subject) -> None:
    declared = subject.declaration
    if missing := case.needs - set(declared.capabilities):
        raise Unsupported(f"needs {', '.join(sorted(capability.value for capability in missing))}")
    sizes = None if isinstance(case, ParserCase) else declared.block_sizes
    if sizes is not None and case.config.block not in sizes:
        raise Unsupported(f"needs blocks of {case.config.block}")


def _require_traits(case: Case, sim: Sim) -> None:
    for name, value in case.traits.items():
        if getattr(sim.settings.traits, name) != value:
            raise Unsupported(f"needs the trait {name}={value}")
