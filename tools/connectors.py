"""Runs real connectors against their baselines, each with the servers that it needs."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import results
from loopback import HOST, server

FOLDER = results.BACKENDS / "connectors"
CHUNK = 4

Options = dict[str, str]


def lmcache_server(folder: str, *more: str) -> AbstractContextManager[int]:
    flags = f"""
        -m lmcache.v1.multiprocess.server --host={HOST} --port={{port}} --chunk-size={CHUNK}
        --supported-transfer-mode=auto --l1-size-gb=0.25 --no-l1-use-lazy --eviction-policy=LRU
        --separate-object-groups --disable-observability
    """
    return server([sys.executable, *flags.split(), *more], folder)


@contextmanager
def lmcache(back_end: dict[str, object], folder: str) -> Iterator[Options]:
    """Start LMCache with its memory as a mere buffer, so that every hit comes from the back end."""
    flags = "--l2-store-policy=skip_l1", f"--l2-adapter={json.dumps(back_end)}"
    with lmcache_server(folder, *flags) as port:
        # On a GPU the server moves the KV itself. On a CPU that has to be asked for.
        extra = {"host": f"tcp://{HOST}", "port": port, "mp_transfer_mode": "lmcache_driven"}
        yield {"extra": json.dumps({f"lmcache.mp.{key}": value for key, value in extra.items()})}


@contextmanager
def lmcache_on_files(folder: str) -> Iterator[Options]:
    entries = f"{folder}/entries"
    with lmcache({"type": "fs", "base_path": entries}, folder) as options:
        yield options | {"entries": entries}


@contextmanager
def lmcache_on_redis(folder: str) -> Iterator[Options]:
    redis = ["redis-server", "--bind", HOST, "--port", "{port}", "--save", ""]
    with server(redis, folder) as port:
        back_end = {"type": "resp", "host": HOST, "port": port, "num_workers": 2}
        with lmcache(back_end, folder) as options:
            yield options | {"entries": f"redis://{HOST}:{port}"}


@contextmanager
def lmcache_for_trtllm(folder: str) -> Iterator[Options]:
    """Start LMCache with no back end, so that it keeps its entries in memory.

    Its connector for TensorRT-LLM asks only once, and would miss what a back end has yet to fetch.
    By default the server takes page 0 for vLLM's null block, and saves nothing from it.
    """
    with lmcache_server(folder, "--null-block-id=-1") as port:
        variables = {"LMCACHE_SERVER_URL": f"tcp://{HOST}:{port}", "LMCACHE_MQ_TIMEOUT": 10}
        yield {"extra": json.dumps(variables)}


@dataclass(frozen=True)
class Run:
    impl: str
    options: Options
    servers: Callable[[str], AbstractContextManager[Options]] | None = None
    flags: list[str] = field(default_factory=lambda: ["-n2"])


_FILE_TIER = {
    "cpu_bytes_to_use": "{bytes}",
    "spec_name": "TieringOffloadingSpec",
    "secondary_tiers": [
        {"type": "fs", "root_dir": "{store}", "n_read_threads": 2, "n_write_threads": 2}
    ],
}
_LMCACHE = {
    "connector": "LMCacheMPConnector",
    "blocks": "2,4",
    "granularity": str(CHUNK),
    # On a CPU, LMCache moves a view of each Mamba tensor to shared memory, and not the tensor.
    "without": "recurrent",
}
_LMCACHE_FOR_TRTLLM = {
    "connector": "Scheduler,Worker",
    "module": "_lmcache_for_trtllm",
    # The server takes a whole number of pages for each of its chunks.
    "blocks": str(CHUNK),
}
_FILES = {
    "extra": json.dumps(_FILE_TIER),
    "shared": "yes",
    "threads": "yes",
    # With Mamba layers, thread timing decides which cases meet the model runner's zeroing of pages.
    "without": "recurrent",
}

RUNS = {
    "example": Run("vllm", {"connector": "ExampleConnector"}),
    "offloading-cpu": Run("vllm", {"connector": "OffloadingConnector"}),
    "offloading-files": Run("vllm", {"connector": "OffloadingConnector", **_FILES}),
    "simple-cpu": Run("vllm", {"connector": "SimpleCPUOffloadConnector"}),
    "multi": Run("vllm", {"connector": "MultiConnector"}),
    # With one worker, no other case's entries are damaged.
    "lmcache-files": Run("vllm", _LMCACHE, lmcache_on_files, ["-n1"]),
    "lmcache-redis": Run("vllm", _LMCACHE, lmcache_on_redis, ["-n1"]),
    "lmcache-trtllm": Run("kvref", _LMCACHE_FOR_TRTLLM, lmcache_for_trtllm, ["-n1"]),
    "hicache": Run("sglang", {"connector": "HiCache"}),
}


def gate(name: str, arguments: list[str], vllm_for_lmcache: str) -> int:
    run, baseline = RUNS[name], FOLDER / f"{name}.json"
    path = [str(FOLDER), os.environ.get("PYTHONPATH", "")]
    if run.options is _LMCACHE:
        path.append(vllm_for_lmcache)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    with (
        TemporaryDirectory() as folder,
        run.servers(folder) if run.servers else nullcontext({}) as addresses,
    ):
        options = [f"--impl-option={k}={v}" for k, v in (run.options | addresses).items()]
        command = [sys.executable, "-m", "kvconform", "run", f"--impl={run.impl}", *options]
        command += [f"--baseline={baseline}", *run.flags, *arguments]
        is_updating = "--update-baseline" in arguments
        if is_updating:
            command.append(f"--report={folder}/report")
        status = subprocess.call(command, env=variables)
        if is_updating and not status:
            results.record(baseline, Path(folder, "report"))
    return status


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments, as --flag=VALUE, go to `kvconform run`."
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(RUNS)}")
    parser.add_argument(
        "--vllm-for-lmcache", default="", help="a folder with a vLLM release that LMCache supports"
    )
    arguments, more = parser.parse_known_args()
    if unknown := set(arguments.names) - RUNS.keys():
        parser.error(f"no run is called {min(unknown)!r}")
    os.environ["DO_NOT_TRACK"] = "1"
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "WARNING")
    # SGLang compiles its hash function with the `ninja` that is beside this interpreter.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    return max(gate(name, more, arguments.vllm_for_lmcache) for name in arguments.names or RUNS)


if __name__ == "__main__":
    sys.exit(main())
