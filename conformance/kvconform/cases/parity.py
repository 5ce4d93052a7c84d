"""The other profiles' workloads, run again with a connector that matches nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from zlib import crc32

from kvconform.driver.events import Measured
from kvconform.sim.case import Case
from kvconform.sim.sim import Sim

_ONE_IN = 12
_MOST_PAGES = 128


def parity_cases(workloads: Iterable[Case]) -> Iterator[Case]:
    """Each is picked by its own id, so adding a case never changes which others are picked."""
    for workload in workloads:
        config = workload.config
        name, _, parameters = workload.id.removesuffix("]").partition("[")
        if name.startswith("every_order"):
            continue  # Their steps are taken by managers of their own.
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


def _steps(workload: Case, sim: Sim) -> list[object]:
    """For each step, what was granted and how many pages of each pool were in use."""
    steps: list[object] = []

    def observe(event: Measured) -> None:
        if event.step is not None:
            granted = {seq.name: span for seq, span in event.step.items()}
            # With a connector, the pages of a request that ended in this step may come back later.
            usages = () if sim.driver.ended_in_step else event.usages
            steps.append((granted, [usage.in_use for usage in usages]))

    sim.driver.watch(observe)
    workload.script(sim)
    return list(steps)


def _compare(workload: Case, sim: Sim) -> None:
    with sim.sibling(connector=False) as plain:
        baseline = _steps(workload, plain)
    for number, (found, expected) in enumerate(zip_longest(_steps(workload, sim), baseline), 1):
        sim.expect(
            "CONN-1",
            found == expected,
            "a step differs from the same step without a connector",
            step=f"{number}, as (positions granted, pages in use by pool)",
            expected=expected,
            found=found,
        )
