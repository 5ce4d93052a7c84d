"""Deals the cases out to the test modules. A case goes to the chapter of its first clause."""

from collections.abc import Iterable
from functools import cache

import pytest

from kvconform.gate.arguments import Arguments
from kvconform.gate.selection import AnyCase, select
from kvconform.spec import CLAUSES, PROFILES
from kvconform.spec.clause import Chapter
from kvconform.suite.executor import Executor
from kvconform.suite.names import EXECUTOR


def parametrize(metafunc: pytest.Metafunc, executor: Executor | None) -> None:
    """Give a chapter's test the selected cases of that chapter.

    Without an executor there is no `--kv-impl`. The default run is then listed, and skipped.
    """
    chapter: Chapter = metafunc.module.CHAPTER
    clauses = {clause.id for clause in chapter.clauses}
    selected = executor.cases if executor else _default_run()
    cases = [case for case in selected if case.clauses[0] in clauses]
    _register_markers(metafunc.config)
    metafunc.parametrize("case", [_as_parameter(case) for case in cases])


def check(case: AnyCase, request: pytest.FixtureRequest) -> None:
    """Fails on a MUST, warns of a SHOULD, and skips a case that the backend does not support."""
    __tracebackhide__ = True
    executor: Executor | None = request.config.pluginmanager.get_plugin(EXECUTOR)
    if executor is None:
        pytest.skip("needs --kv-impl")
    executor.check(case)


@cache
def _default_run() -> Iterable[AnyCase]:
    """Return the default cases for a manager, followed by those for a server."""
    return [case for impl in ("", "http://") for case in select(Arguments(impl)).cases.values()]


def _marker_name(clause_or_profile: str) -> str:
    """`-m` takes only identifiers, so the clause `REUSE-3` is `kv_reuse_3`."""
    return "kv_" + clause_or_profile.lower().replace("-", "_")


@cache
def _marker(clause_or_profile: str) -> pytest.MarkDecorator:
    marker: pytest.MarkDecorator = getattr(pytest.mark, _marker_name(clause_or_profile))
    return marker


@cache
def _register_markers(config: pytest.Config) -> None:
    for clause in CLAUSES:
        config.addinivalue_line("markers", f"{_marker_name(clause)}: a case that cites {clause}")
    for profile in PROFILES:
        config.addinivalue_line("markers", f"{_marker_name(profile)}: a case of that profile")


def _as_parameter(case: AnyCase) -> object:
    markers = [_marker(name) for name in (*case.clauses, case.profile)]
    return pytest.param(case, id=case.id, marks=markers)
