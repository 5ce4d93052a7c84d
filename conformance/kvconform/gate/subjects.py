"""Loads an implementation into this process, for the commands that run no cases."""

from collections.abc import Sequence

from kvconform.driver.config import Subject
from kvconform.driver.declarations import declaration_of
from kvconform.gate.arguments import parse_options
from kvconform.loading import load_implementation


def load_subject(impl: str, option_pairs: Sequence[str] = ()) -> Subject:
    """`impl` is `NAME`, or `NAME,KEY=VALUE,...` with options for that implementation alone."""
    name, *own_pairs = impl.split(",")
    options = parse_options([*option_pairs, *own_pairs])
    implementation = load_implementation(name)
    return Subject(implementation, declaration_of(implementation, options), options)
