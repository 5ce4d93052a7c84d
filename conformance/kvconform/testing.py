"""The suite's cases, or your own stories, as ordinary pytest tests. See docs/pytest.md."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

from kvconform.cases.registry import Story
from kvconform.diagnose.reproduction import run_and_reproduce
from kvconform.driver.config import Subject
from kvconform.driver.declarations import declaration_of
from kvconform.gate.arguments import Arguments, UsageError
from kvconform.gate.selection import select
from kvconform.loading import load_implementation
from kvconform.protocol import Capability, Implementation
from kvconform.runner import run_case
from kvconform.sim.case import Case
from kvconform.sim.sim import Sim
from kvconform.suite.outcomes import Advisory, end_test

__all__ = ["Advisory", "Case", "Sim", "cases", "check", "story"]


def cases(
    *,
    profiles: Iterable[str] = (),
    clauses: Iterable[str] = (),
    keyword: str = "",
    scenarios: Iterable[str] = (),
    thorough: bool = False,
) -> list[Case]:
    """Return the cases that `kvconform run` selects with these options. `str(case)` is an id."""
    arguments = Arguments(
        impl="",
        profiles=list(profiles),
        clauses=list(clauses),
        keyword=keyword,
        scenarios=list(map(str, scenarios)),
        thorough=thorough,
    )
    try:
        return [case for case in select(arguments).cases.values() if isinstance(case, Case)]
    except UsageError as error:
        raise ValueError(str(error)) from None


def story(
    script: Callable[..., None], *, needs: Iterable[Capability | str] = (), **parameters: object
) -> list[Case]:
    """A case for each combination of the parameters that are lists. `script` is given a `Sim`."""
    needed = frozenset(map(Capability, needs))
    return list(Story(script, ("KV-1",), needed, {}, parameters).cases())


def check(
    case: Case,
    impl: str | Implementation,
    options: Mapping[str, str] | None = None,
    *,
    device: str | None = None,
    seed: int = 0,
) -> None:
    """Fail the test on a MUST, warn of a SHOULD, and skip it if the case cannot run to its end."""
    __tracebackhide__ = True
    implementation = _load(impl) if isinstance(impl, str) else impl
    declared = declaration_of(implementation, options or {})
    subject = Subject(implementation, declared, options or {}, device, seed)
    run = partial(run_case, subject=subject)
    end_test(run_and_reproduce(case, run, seed, blames=bool(declared.connector)))


_load = cache(load_implementation)
