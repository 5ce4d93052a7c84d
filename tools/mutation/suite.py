"""The suite's cases, run on whichever kvref an import gives."""

import gc
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from types import CodeType

import torch

from kvconform.catalog import catalog
from kvconform.driver.config import Subject
from kvconform.results import Outcome
from kvconform.runner import run_case
from kvconform.sim.case import Case
from mutation.children import in_child, limit_time
from mutation.records import Verdict
from mutation.sources import ADAPTER, substitute

_LISTED_EVERY = 40
"""Only one case in so many also runs with `memory=listed`, which differs in just a few lines."""


@cache
def runs() -> dict[str, tuple[Case, dict[str, str]]]:
    """Each case with the adapter's options, by name."""
    listed = {"memory": "listed"}
    return {
        **{case.id: (case, {}) for case in catalog()},
        **{f"{case.id} listed": (case, listed) for case in catalog()[::_LISTED_EVERY]},
    }


def run(name: str) -> Outcome:
    case, options = runs()[name]
    implementation = import_module(ADAPTER).kvconform_implementation
    return run_case(case, Subject(implementation, implementation.declare(options), options)).outcome


def preload() -> None:
    """Pay once, before any fork, for imports and for what is built on first use."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    run(next(iter(runs())))
    gc.freeze()


def judge(codes: Mapping[str, CodeType], cases: Sequence[tuple[str, float]]) -> Verdict:
    """Run cases on this code until one fails. Each comes with its CPU seconds on the original."""

    def outcomes() -> Iterator[Outcome]:
        substitute(codes)
        for name, seconds in cases:
            limit_time(1 + 10 * seconds)
            try:
                outcome = run(name)
            except Exception:  # An implementation that cannot be imported gets no verdict.
                outcome = "error"
            yield outcome
            if outcome == "failed":
                return

    if not cases:
        return Verdict("unreached", 0)
    found, exit_code = in_child(outcomes)
    if exit_code > 0:
        raise SystemExit("The mutation tool itself has failed.")
    if exit_code and len(found) < len(cases):  # CALL-1 forbids hanging and ending the process.
        return Verdict("hung or crashed", len(found) + 1, cases[len(found)][0])
    if "failed" in found:
        return Verdict("failed", len(found), cases[len(found) - 1][0])
    if "error" in found:
        return Verdict("suite error", len(found))
    return Verdict("advisory" if "advisory" in found else "passed", len(found))
