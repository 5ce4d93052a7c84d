"""Needs vLLM: `nox -s backends -- vllm` runs it."""

from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvconform.adapters.vllm.registry import DEFAULTS, NOT_RUN
from kvconform.adapters.vllm.release import TRIED


def test_every_registered_connector_is_run_or_has_a_reason():
    assert sorted(KVConnectorFactory._registry) == sorted([*DEFAULTS, *NOT_RUN])


def test_every_tried_release_but_the_pinned_one_has_a_baseline_of_its_own():
    baselines = (Path(__file__).parents[2] / "backends/vllm/releases").glob("*.json")
    assert sorted(["0.36.0", *(baseline.stem for baseline in baselines)]) == sorted(TRIED)
