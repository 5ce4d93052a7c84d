"""LMCache's server and Redis on this machine, for as long as a script runs."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

HOST = "127.0.0.1"

os.environ.setdefault("LMCACHE_LOG_LEVEL", "CRITICAL")


@contextmanager
def _listening(*command: str) -> Iterator[int]:
    """Run a server on a free port, and yield the port. `{port}` stands for it in the command."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([word.replace("{port}", str(port)) for word in command])
    try:
        while process.poll() is None:
            with socket.socket() as client:
                if client.connect_ex((HOST, port)) == 0:
                    break
            time.sleep(0.1)
        yield port
    finally:
        process.kill()


def redis_server() -> AbstractContextManager[int]:
    """Run Redis, and yield its port."""
    flags = "--bind", HOST, "--port", "{port}", "--save", "", "--logfile", os.devnull
    return _listening("redis-server", *flags)


@contextmanager
def server(chunk: int, *more: str) -> Iterator[dict[str, Any]]:
    """Run LMCache's server, and yield the extra config with which a connector reaches it."""
    flags = f"""
        -m lmcache.v1.multiprocess.server --host={HOST} --port={{port}} --chunk-size={chunk}
        --supported-transfer-mode=auto --l1-size-gb=0.1 --no-l1-use-lazy --eviction-policy=LRU
        --disable-observability
    """
    with _listening(sys.executable, *flags.split(), *more) as port:
        extra = {"host": f"tcp://{HOST}", "port": port, "mp_transfer_mode": "lmcache_driven"}
        yield {f"lmcache.mp.{key}": value for key, value in extra.items()}
