"""Other cases, run again with a connector that matches nothing and so must change nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile, zip_longest
from typing import NamedTuple
from zlib import crc32

from kvconform.driver.events import Measured
from kvconform.sim.case import Case
from kvconform.sim.sim import Sim

_ONE_IN = 12
_MOST_PAGES = 128


def parity_cases(workloads: Iterable[Case]) -> Iterator[Case]:
    """A sample of the workloads. A hash of its id picks each, so a new case displaces no other."""
    for workload in workloads:
        config = workload.config
        name, _, parameters = workload.id.removesuffix("]").partition("[")
        if name.startswith("every_order"):
            continue  # These stories take their steps on sibling managers, which are not watched.
        if config.has_state and config.max_drafts:
            continue  # A connector cannot be told of the drafts' states.
        small = config.setting("max_tokens") <= _MOST_PAGES * config.block
        # Upstream's connectors need reuse to be on.
        eligible = small and config.setting("enable_block_reuse", True)
        is_picked = crc32(workload.id.encode()) % _ONE_IN == 0
        if eligible and is_picked and not (config.connector or config.store):
            label = f"{name},{parameters}" if parameters else name
            yield _with_idle_connector(workload, f"idle_connector_changes_nothing[{label}]")


def _with_idle_connector(workload: Case, name: str) -> Case:
    fit = workload.fit
    return replace(
        workload,
        fit=(lambda declared: _with_idle_connector(fit(declared), name)) if fit else None,
        id=name,
        clauses=("CONN-1", "CONN-3"),
        config=replace(workload.config, connector=True),
        script=partial(_compare, workload),
    )


class _Step(NamedTuple):
    granted: dict[str, range]
    in_use: list[int]
    may_hit_otherwise: bool
    """Without an order of eviction, two runs may have kept different prefixes by now."""
    follows_a_reply: bool
    """Whether any request but the newest has generated a token."""


def _steps(workload: Case, sim: Sim) -> list[_Step]:
    """Run the workload, and return what was granted and in use at each of its steps."""
    steps: list[_Step] = []
    is_unordered = sim.driver.settings.traits.eviction == "unspecified"

    def observe(event: Measured) -> None:
        if event.step is not None:
            granted = {seq.name: span for seq, span in event.step.items()}
            # With a connector, the pages of a request that ended in this step may come back later.
            usages = () if sim.driver.ended_in_step else event.usages
            in_use = [usage.in_use for usage in usages]
            may_hit_otherwise = is_unordered and sim.model.budget.may_have_evicted
            earlier = sim.driver.admitted[:-1]
            follows_a_reply = any(len(seq.tokens) > seq.prompt_length for seq in earlier)
            steps.append(_Step(granted, in_use, may_hit_otherwise, follows_a_reply))

    sim.driver.watch(observe)
    workload.script(sim)
    return list(steps)  # A copy, as `observe` also sees the leak check that follows.


def _reuses_replies(sim: Sim) -> bool:
    return sim.driver.settings.traits.reuses_generated


def _compare(workload: Case, sim: Sim) -> None:
    with sim.sibling(connector=False) as plain:
        baseline = _steps(workload, plain)
    steps = _steps(workload, sim)
    if _reuses_replies(plain) and not _reuses_replies(sim):
        # A later hit may be on a reply, which the manager has declared not to keep here.
        baseline = list(takewhile(lambda step: not step.follows_a_reply, baseline))
        steps = steps[: len(baseline)]
    for number, (ours, theirs) in enumerate(zip_longest(steps, baseline), 1):
        if ours and theirs and ours.may_hit_otherwise and ours.granted != theirs.granted:
            return
        found, expected = (step and (step.granted, step.in_use) for step in (ours, theirs))
        sim.expect(
            "CONN-1",
            found == expected,
            "a step differs from the same step without a connector",
            step=f"{number}, as (positions granted, pages in use by pool)",
            expected=expected,
            found=found,
        )
