"""Ends a pytest test as a case's result says."""

import warnings

import pytest

from kvconform.results import CaseResult, Finding
from kvconform.spec import CLAUSES


class Advisory(UserWarning):
    """A SHOULD was missed."""


def end_test(result: CaseResult) -> None:
    __tracebackhide__ = True
    if result.outcome in ("unsupported", "cut_short"):
        pytest.skip(result.reason)
    if result.outcome == "known_failure":
        pytest.xfail(result.reason)
    if result.outcome in ("failed", "error"):
        pytest.fail(failure_text(result), pytrace=False)
    for finding in result.findings:
        warnings.warn(Advisory(_text(finding)), stacklevel=3)


def failure_text(result: CaseResult) -> str:
    text = result.reason or _text(result.findings[0])
    return text.encode(errors="backslashreplace").decode()  # xdist sends it as UTF-8.


def _text(finding: Finding) -> str:
    details = (f"  {label}: {text}" for label, text in finding.details.items())
    heading = f"{finding.clause}: {CLAUSES[finding.clause].text}"
    return "\n".join([heading, f"  {finding.message}", *details])
