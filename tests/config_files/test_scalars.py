"""Values are read as PyYAML, the servers' loader, reads them."""

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvconform.llm_args.operator.nodes import Scalar
from kvconform.llm_args.operator.scalars import read_scalar
from kvconform.llm_args.operator.search import Survey

WORDS = "y n yes No ON oFF ~ Null 1e3 1.0e3 1.0e+3 .5 -.5 1. 010 08 0o10 0x1F 0b11 1_000 1:30 -.inf"


@pytest.mark.parametrize("spelt", [*WORDS.split(), "'1'", "!!str 1", "!!int '7'", "2026-01-02", ""])
def test_spelling(spelt):
    text = f"key: {spelt}\n"
    (root,) = Survey(text).documents
    assert repr(read_scalar(root.entries["key"].value)) == repr(yaml.safe_load(text)["key"])


@given(st.from_regex(r"[-+]?[0-9.][0-9_.:eExb+-]{0,6}[0-9]", fullmatch=True))
@example("0x_1")
@settings(deadline=None, derandomize=True, database=None, max_examples=300)
def test_number_like_text(spelt):
    value = read_scalar(Scalar(0, len(spelt), spelt, "", None))
    expected = yaml.safe_load(f"key: {spelt}")["key"]
    assert type(value) is type(expected)
    assert value == pytest.approx(expected)
