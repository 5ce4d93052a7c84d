"""A CPU in place of the GPU under vLLM's offloading workers. Its copies run as late as they may."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch

_POLLS = 2
"""A copy that nobody waits for runs when its event is queried this often."""


class Stream:
    def __init__(self, priority: int = 0) -> None:
        self._queue: deque[Callable[[], None]] = deque()
        self.queued = 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def push(self, work: Callable[[], None]) -> None:
        self._queue.append(work)
        self.queued += 1

    def run_until(self, count: int) -> None:
        while self.queued - len(self._queue) < count:
            self._queue.popleft()()

    def wait_stream(self, model: "Stream") -> None:
        """The model's stream never lags."""

    def wait_event(self, event: "Event") -> None:
        self.push(event.wait)


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self.record(Stream())

    def record(self, stream: Stream) -> None:
        count = stream.queued
        self.wait: Callable[[], None] = lambda: stream.run_until(count)
        self._polls = 0

    def query(self) -> bool:
        self._polls += 1
        if self._polls >= _POLLS:
            self.wait()
        return self._polls >= _POLLS

    def synchronize(self) -> None:
        self._polls = _POLLS
        self.wait()

    def elapsed_time(self, end: "Event") -> float:
        return 1.0


class _ModelStream(Stream):
    def wait_event(self, event: Event) -> None:
        event.wait()


class _Torch:
    Event = Event
    cuda = SimpleNamespace(Stream=Stream, current_stream=_ModelStream)
    accelerator = SimpleNamespace(current_stream=_ModelStream)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class _Platform:
    """Stands in for `current_platform`. It claims to be ROCm, whose host pool needs no barrier."""

    Stream = Stream
    current_stream = _ModelStream
    current = Stream()

    def __getattr__(self, question: str) -> Callable[[], bool]:
        return lambda: question in ("is_cuda_alike", "is_rocm")

    @contextmanager
    def stream(self, stream: Any) -> Iterator[None]:
        self.current = stream
        yield

    def swap_blocks_batch(self, *columns: torch.Tensor, **order: bool) -> None:
        rows = list(zip(*(column.tolist() for column in columns), strict=True))

        def copy() -> None:
            for source, target, size in rows:
                ctypes.memmove(target, source, size)

        self.current.push(copy)


class _OnDevice(torch.Tensor):
    is_cuda = True


class _CopyBackend:
    def init(self, gpu: Any, cpu: Any, device: Any, loads: Stream, stores: Stream) -> None:
        self._ways = {False: (cpu, gpu, loads), True: (gpu, cpu, stores)}

    def launch_copy(
        self,
        sources: list[int],
        targets: list[int],
        is_store: bool,
        event_idx: int,
        events_list: list[tuple[int, Event]],
        wait_event: Event | None = None,
    ) -> None:
        source, target, stream = self._ways[is_store]

        def copy() -> None:
            for name in source:
                target[name][targets] = source[name][sources]

        stream.push(copy)
        events_list.append((event_idx, event := Event()))
        event.record(stream)

    def shutdown(self) -> None:
        """Unlike `DmaCopyBackend`, this has no thread to stop."""


def under_offloading() -> str:
    """Put the stand-ins under `OffloadingConnector`, and return the names of what they replace."""
    if find_spec("vllm.v1.kv_offload.cpu.platforms"):
        _as_device_runtime()
    else:
        _in_gpu_worker()
    return (
        "`swap_blocks_batch`, its CUDA streams and events, the checks for a GPU, pinning, "
        "and the ranks' waits for each other"
    )


def _as_device_runtime() -> None:
    """From 0.35.0 on, each platform brings a runtime that makes its copies."""
    from vllm.v1.kv_offload.cpu import spec
    from vllm.v1.kv_offload.cpu.endpoints import local
    from vllm.v1.kv_offload.cpu.engines import torch as engine
    from vllm.v1.kv_offload.cpu.platforms import base, factory
    from vllm.v1.kv_offload.tiering import spec as tiering

    engine.torch = _Torch()
    engine.PIN_MEMORY = local.PIN_MEMORY = False
    # All ranks are made in one thread, and so have no process group to ask.
    spec._all_workers_barrier = tiering._reject_workers_across_nodes = lambda: None
    platform = _Platform()
    config = engine.TorchEngineConfig(platform, platform.swap_blocks_batch)

    class Runtime(base.DeviceRuntime):  # type: ignore[misc]
        capabilities = base.RuntimeCapabilities(cpu_offload=True)

        def create_copy_engine(self, *, device_to_cpu: bool, **memory: object) -> Any:
            return engine.TorchCopyEngine(config, device_to_cpu=device_to_cpu)

    factory.DeviceRuntimeFactory.get_runtime = lambda platform: Runtime()


def _in_gpu_worker() -> None:
    from vllm.v1.kv_offload.cpu import gpu_worker, spec

    gpu_worker.torch, gpu_worker.PIN_MEMORY = _Torch(), False
    gpu_worker.ops = gpu_worker.current_platform = spec.current_platform = _Platform()
    start = gpu_worker.CPUOffloadingWorker.__init__

    def on_device(self: Any, kv_caches: Any, **rest: Any) -> None:
        tensors = [replace(t, tensor=t.tensor.as_subclass(_OnDevice)) for t in kv_caches.tensors]
        start(self, replace(kv_caches, tensors=tensors), **rest)

    gpu_worker.CPUOffloadingWorker.__init__ = on_device


def under_simple_offloading() -> str:
    """Put the stand-ins under `SimpleCPUOffloadConnector`, and return what they replace."""
    from vllm.v1.simple_kv_offload import worker

    worker.torch, worker.DmaCopyBackend, worker.PIN_MEMORY = _Torch(), _CopyBackend, False
    return "`DmaCopyBackend`, its CUDA streams and events, and pinning"
