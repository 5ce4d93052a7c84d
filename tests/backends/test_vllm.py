"""Needs vLLM: `nox -s backends -- vllm` runs it."""

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvconform.adapters.vllm.registry import DEFAULTS, NOT_RUN


def test_every_registered_connector_is_run_or_has_a_reason():
    assert sorted(KVConnectorFactory._registry) == sorted([*DEFAULTS, *NOT_RUN])
