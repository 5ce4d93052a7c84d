"""Tells a connector's failure from its manager's, by a rerun with the scripted connector."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kvconform.checks.model.ledger import common_length
from kvconform.driver.fingerprints import token_keys
from kvconform.ops.base import Op
from kvconform.ops.requests import Admit
from kvconform.ops.steps import Run, Step
from kvconform.ops.store import Damage
from kvconform.ops.transfers import Transfer
from kvconform.results import CaseResult
from kvconform.scenario.format import Scenario
from kvconform.scenario.loading import as_case
from kvconform.sim.case import Case


def at_fault(scenario: Scenario, run: Callable[[Case], CaseResult]) -> str:
    """Say whether the manager or the connector is at fault.

    The steps are taken again with the scripted connector, once for each way in which it may load.
    """
    outcomes = set()
    for load in ("synchronous", "asynchronous"):
        changes = {"store": False, "connector": True, "blame": {}, "requires": [], "lenient": True}
        scripted = scenario.model_copy(update=changes | {"steps": list(_steps(scenario, load))})
        again = run(as_case(scripted, "scripted"))
        if again.outcome == "failed":
            finding = again.findings[0]
            return f"the manager: with the scripted connector it breaks {finding.clause} too"
        outcomes.add(again.outcome)
    if outcomes <= {"passed", "advisory"}:
        return "the connector: the same steps pass with the scripted one in its place"
    return "not known: these steps cannot be taken with the scripted connector"


def _steps(scenario: Scenario, load: str) -> Iterator[Op]:
    """Yield the scenario's steps, with offers and transfers for the scripted connector.

    Each request is offered what it shares with an earlier one. After damage, its load fails.
    """
    block = scenario.llm_args.kv_cache_config.tokens_per_block
    earlier: list[tuple[Admit, list[int]]] = []
    is_damaged = False
    for step in scenario.steps:
        is_damaged |= isinstance(step, Damage)
        if isinstance(step, Admit):
            keys = token_keys(list(step.tokens), step.media)
            alike = (theirs for other, theirs in earlier if other.scope == step.scope)
            known = max((common_length(theirs, keys[:-1]) for theirs in alike), default=0)
            earlier.append((step, keys))
            offer = {"external": known - known % block, "load": load, "expect": None}
            step = replace(step, **offer)  # type: ignore[arg-type]
        yield step
        if load == "asynchronous" and isinstance(step, Step | Run):
            for admitted, _ in earlier:
                if admitted.manager == step.manager:
                    end = "load-fails" if is_damaged else "load-ends"
                    yield Transfer(admitted.request, end, manager=step.manager)  # type: ignore[arg-type]
