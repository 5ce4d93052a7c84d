"""Runs faults against the suite, and shows which clauses catch which: `nox -s faults`."""

import argparse
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from kvconform.catalog import catalog
from kvconform.diagnose.reproduction import run_and_reproduce
from kvconform.driver.config import Subject
from kvconform.faults import FAULTS, VARIANTS, Fault, Variant
from kvconform.results import CaseResult
from kvconform.runner import run_case
from kvconform.sim.case import Case

SAMPLE_STRIDE = 397
"""A prime, so that the sample does not fall in step with the cases' parameters."""
MOST_MEDIAN_STEPS = 10

CASES = {case.id: case for case in catalog()}
SCRIPTED = [case for case in CASES.values() if not case.is_random]
WALKS = [case for case in CASES.values() if case.is_random]


def run(implementation: Fault | Variant, case: Case) -> CaseResult:
    return run_case(case, Subject(implementation, implementation.declare({}), {}))


@cache
def base_passes(base: Variant, case_id: str) -> bool:
    return run(base, CASES[case_id]).outcome == "passed"


def clause_that_catches(fault: Fault, case: Case) -> str | None:
    findings = run(fault, case).findings
    return findings[0].clause if findings and base_passes(fault.base, case.id) else None


@dataclass(frozen=True)
class Catch:
    fault: Fault
    clauses: Counter[str]
    """How many scripted cases fail each clause."""
    walk_steps: int | None
    """The length of the shrunk scenario of the first random walk that fails."""

    @property
    def is_caught(self) -> bool:
        return self.fault.clause in self.clauses

    def __str__(self) -> str:
        clauses = ", ".join(f"{clause} x{n}" for clause, n in self.clauses.most_common())
        walk = "" if self.walk_steps is None else f"; a walk, in {self.walk_steps} steps"
        return f"{self.fault.id:36} {'' if self.is_caught else 'ESCAPED '}{clauses}{walk}"


def hunt(fault: Fault, cases: Iterable[Case], walks: Iterable[Case]) -> Catch:
    chosen = {case.id: case for case in (CASES[fault.case], *cases)}.values()
    clauses = Counter(filter(None, (clause_that_catches(fault, case) for case in chosen)))
    for walk in walks:
        result = run_and_reproduce(walk, partial(run, fault), seed=0)
        if result.outcome == "failed" and result.scenario and base_passes(fault.base, walk.id):
            return Catch(fault, clauses, len(result.scenario["steps"]))
    return Catch(fault, clauses, None)


def report_faults(faults: Sequence[Fault], *, every_case: bool, walk_all: bool) -> bool:
    cases = SCRIPTED if every_case else SCRIPTED[::SAMPLE_STRIDE]
    walked = [fault for fault in faults if walk_all or fault.source]
    catches = []
    for fault in faults:
        catches.append(hunt(fault, cases, WALKS if fault in walked else ()))
        print(catches[-1], flush=True)
    caught = [catch.fault for catch in catches if catch.is_caught]
    reported = [sum(bool(fault.source) for fault in some) for some in (caught, faults)]
    print(f"\nCaught: {len(caught)} of {len(faults)} faults.")
    print(f"Of those from public reports: {reported[0]} of {reported[1]}.")
    lengths = [catch.walk_steps for catch in catches if catch.walk_steps is not None]
    print(
        f"The random walks alone catch {len(lengths)} of the {len(walked)} that they were run on."
    )
    if lengths:
        print(
            f"Shrunk scenarios have a median of {statistics.median(lengths):g} steps "
            f"(target: {MOST_MEDIAN_STEPS} or fewer), and at most {max(lengths)}."
        )
    return len(caught) == len(faults)


def report_variant(variant: Variant, *, every_case: bool) -> bool:
    cases = [case for case in CASES.values() if every_case or not case.is_thorough]
    results = [run(variant, case) for case in cases]
    counts = Counter(result.outcome for result in results)
    missed = sorted({finding.clause for result in results for finding in result.findings})
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    print(f"{variant.id:36} {outcomes} {' '.join(missed)}".rstrip(), flush=True)
    alarms = [result for result in results if result.outcome in ("failed", "error")]
    for result in alarms:
        print(f"  {result.id}: {result.reason or result.findings[0].message}", flush=True)
    return not alarms


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s faults --", description=__doc__)
    parser.add_argument("ids", nargs="*", metavar="ID", help="faults or valid variants")
    parser.add_argument("--variants", action="store_true", help="every valid variant")
    parser.add_argument("--all", action="store_true", help="every case, those of --thorough too")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.ids if name not in FAULTS | VARIANTS]:
        parser.error(f"no fault or valid variant is called {unknown[0]!r}")
    names = [*arguments.ids, *VARIANTS] if arguments.variants else arguments.ids or list(FAULTS)
    variants = [VARIANTS[name] for name in names if name in VARIANTS]
    sound = [report_variant(variant, every_case=arguments.all) for variant in variants]
    if faults := [FAULTS[name] for name in names if name in FAULTS]:
        walk_all = arguments.all or bool(arguments.ids)
        sound.append(report_faults(faults, every_case=arguments.all, walk_all=walk_all))
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
