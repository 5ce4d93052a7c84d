"""An adapter's answers are held to the protocol's annotations, in process and over the pipe."""

import numpy as np
import pytest
from pydantic import ValidationError

from kvconform.driver.backend import validated
from kvconform.driver.errors import Violation
from kvconform.process.messages import TO_PROGRAM
from kvconform.protocol import Group, Layout, Pool, Removed, Reservation, Stored, Traits, Usage


@pytest.mark.parametrize(
    ("call", "answer", "cause"),
    [
        ("admit", -1, "the answer: Input should be greater than or equal to 0"),
        ("admit", True, "the answer: Input should be a valid integer"),
        ("fork", 1, "the answer: Input should be a valid boolean"),
        ("layout", Layout(4, [Pool(1, 0)], []), "pools.0.slots_per_page: "),
        ("layout", Layout(4, [], [], Traits(token_limit=9)), "traits.token_limit: "),
        ("reserve", Reservation({"a": range(0, 4, 2)}), "granted.a: a grant is a range"),
        ("take_events", [Stored(-1, None, [], [])], "0.group: "),
        ("take_events", [Removed(-1, [])], "0.group: "),
    ],
)
def test_a_malformed_answer_names_its_cause(call, answer, cause):
    with pytest.raises(Violation, match="CALL-2") as caught:
        validated(call, answer)
    assert caught.value.finding.details["expected"].startswith(cause)


@pytest.mark.parametrize(
    ("call", "answer"),
    [
        ("admit", np.int32(3)),
        ("usage", [Usage(2, 0, -1)]),
        ("layout", Layout(4, [], [Group([0], ring=np.True_)])),
    ],
)
def test_an_answer_within_its_annotation_is_taken(call, answer):
    assert validated(call, answer) == answer


def test_the_pipe_checks_types_and_leaves_bounds_to_the_driver():
    assert TO_PROGRAM["probe"].result.validate_python(-1) == -1
    with pytest.raises(ValidationError):
        TO_PROGRAM["is_transferring"].result.validate_python(1)
