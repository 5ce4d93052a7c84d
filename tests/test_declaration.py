"""An adapter's declaration is checked before any case runs."""

from types import SimpleNamespace

import pytest

from kvconform import LoadError
from kvconform.driver.declarations import declaration_of
from kvconform.protocol import Capability, Declaration


def declaring(answer):
    return SimpleNamespace(declare=lambda options: answer)


def test_capabilities_may_be_strings():
    declared = declaration_of(declaring(Declaration("a", "1", ["reuse", Capability.SALT], [4])), {})
    assert declared.capabilities == frozenset({Capability.REUSE, Capability.SALT})
    assert all(isinstance(capability, Capability) for capability in declared.capabilities)
    assert declared.block_sizes == frozenset({4})


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"name": "a"}, "must return a kvconform.protocol.Declaration"),
        (Declaration("a", "1", protocol=2), "written for protocol version 2"),
        (Declaration("", "1"), "name: Input should be a string that is not empty, not ''"),
        (Declaration("a", 1.0), "version: Input should be a string"),
        (Declaration("a", "1", "reuse"), "capabilities: Input should be a list or a set"),
        (Declaration("a", "1", {"reuse": False}), "capabilities: Input should be a list or a set"),
        (Declaration("a", "1", ["resue"]), "unknown capability 'resue'. The nearest is 'reuse'"),
        (Declaration("a", "1", block_sizes=16), "block_sizes: Input should be a list or a set"),
        (Declaration("a", "1", block_sizes=[0]), "block_sizes.0: .* or equal to 1, not 0"),
        (Declaration("a", "1", block_sizes=[True]), "block_sizes.0: .* integer, not True"),
        (Declaration("a", "1", block_sizes=[]), "block_sizes is empty"),
    ],
)
def test_a_malformed_declaration(answer, message):
    with pytest.raises(LoadError, match=message):
        declaration_of(declaring(answer), {})


def test_an_option_that_the_adapter_refuses(project):
    project.command("run", "--impl-option=memory=tape").expect(2, "kvref takes memory=tensors")
