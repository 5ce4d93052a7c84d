"""The workers' side of a real connector: KV tensors, and the calls of vLLM's model runner."""

from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import allocate_kv_cache

from kvconform.adapters.stand_ins import Inert
from kvconform.adapters.vllm import release
from kvconform.adapters.vllm.config import copy_with_sections
from kvconform.adapters.vllm.model import HEAD_SIZE, HEADS, layer_name
from kvconform.adapters.vllm.process_groups import ProcessGroups


class Tensors:
    """The KV tensors of one rank.

    Each of the model's four heads holds 16 bits of a fingerprint, and the ranks divide the heads.
    """

    def __init__(self, config: Any, cache_config: Any, rank: int) -> None:
        heads = HEADS // config.parallel_config.world_size
        self._heads = slice(rank * heads, (rank + 1) * heads)
        self._block = config.cache_config.block_size
        layout = config.cache_config.get_resolved_kv_cache_layout()
        caches = allocate_kv_cache(cache_config, torch.device("cpu"), layout)
        self.by_layer = {name: caches[name] for name in map(layer_name, range(len(caches)))}
        self._axes = [(cache.shape, cache.stride()) for cache in self.by_layer.values()]

    @cached_property
    def _words(self) -> list[NDArray[np.int16]]:
        """Each layer's tensor as 16-bit words, by page, head, offset, plane and channel.

        The views are made at their first use, because LMCache moves CPU tensors to shared memory
        when they are registered, and sorts their axes there.
        """
        shape = (-1, self._heads.stop - self._heads.start, self._block, 2, HEAD_SIZE)
        return [
            cache.as_strided(*axes).view(torch.int16).view(shape).numpy()
            for cache, axes in zip(self.by_layer.values(), self._axes, strict=True)
        ]

    def prepare(self, step: Any) -> None:
        """Zero and copy the step's blocks, as `GPUModelRunner.update_requests` does on a GPU."""
        for words in self._words:
            words[step.new_block_ids_to_zero or []] = 0
        for words in self._words:
            for copy in step.kv_cache_block_copies or ():
                words[copy.dst_block_id] = words[copy.src_block_id]

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], words: NDArray[np.int16]
    ) -> None:
        pages, offsets = np.divmod(slots, self._block)
        self._words[layer][pages, :, offsets, plane] = words[:, self._heads, None]

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.int16]:
        pages, offsets = np.divmod(slots, self._block)
        return np.asarray(self._words[layer][pages, :, offsets, plane, -1])


class _Opening(Inert):
    """The parts of a model runner that touch KV before the model runs."""

    encoder_cache = aux_output_connector = None

    def __init__(self, connector: Any, tensors: Tensors, step: Any) -> None:
        self.update_requests = tensors.prepare
        self.kv_connector = connector
        connector.no_forward = lambda _: connector.pre_forward(step)


class Worker:
    def __init__(self, config: Any, cache_config: Any, rank: int, tensors: Tensors) -> None:
        self._config = copy_with_sections(config)
        self._tensors, self._caches = tensors, tensors.by_layer
        self._config.parallel_config.rank = rank
        layers = {name: SimpleNamespace(kv_cache=cache) for name, cache in self._caches.items()}
        self._config.compilation_config.static_forward_context = layers
        self._groups = ProcessGroups(rank, config.parallel_config.world_size)
        self._groups.make_current()
        with set_current_vllm_config(self._config):
            role = KVConnectorRole.WORKER
            self.connector = KVConnectorFactory.create_connector(self._config, role, cache_config)
            kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
            self._runner = release.runners_connector(self._config, cache_config, self._caches)
        self._failed: set[int] = set()

    def start_step(self, step: Any) -> set[int]:
        """Returns the blocks whose load has failed."""
        self._groups.make_current()
        with self._forward_context(step):
            # Given a step without tokens, vLLM's runner stops where the model would begin. So
            # vLLM's own code decides the order of the connector's calls and the writes to blocks.
            opening = _Opening(self._runner, self._tensors, step)
            GPUModelRunner.execute_model(opening, replace(step, total_num_scheduled_tokens=0))
            for name in self._layers_run(step):
                self.connector.wait_for_layer_load(name)
        self._failed = set(self.connector.get_block_ids_with_load_errors())
        return self._failed

    def end_step(self, step: Any) -> Any:
        self._groups.make_current()
        with self._forward_context(step):
            for name, metadata in self._layers_run(step).items():
                self.connector.save_kv_layer(name, self._caches[name], metadata)
        self._runner.finish_forward()
        output = self._runner.post_forward(step.finished_req_ids)
        output.invalid_block_ids |= self._failed
        return release.with_held_transfers(self._runner, release.runner_output([], [], output))

    def shutdown(self) -> None:
        self._groups.make_current()
        self.connector.shutdown()

    def _layers_run(self, step: Any) -> dict[str, object]:
        """The layers that the step runs, each with empty attention metadata: no kernel reads it."""
        return dict.fromkeys(self._caches if step.num_scheduled_tokens else (), SimpleNamespace())

    def _forward_context(self, step: Any) -> Any:
        return set_forward_context(self._layers_run(step) or None, self._config)
