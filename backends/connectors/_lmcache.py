"""An LMCache server on this machine, for as long as a script runs."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from _engine import BLOCK

os.environ.setdefault("LMCACHE_LOG_LEVEL", "CRITICAL")


@contextmanager
def server() -> Iterator[dict[str, Any]]:
    """Gives the connector's extra config."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    flags = f"""
        -m lmcache.v1.multiprocess.server --host={host} --port={port} --chunk-size={BLOCK}
        --supported-transfer-mode=auto --l1-size-gb=0.1 --no-l1-use-lazy --eviction-policy=LRU
        --disable-observability
    """
    process = subprocess.Popen([sys.executable, *flags.split()])
    try:
        while process.poll() is None:
            with socket.socket() as client:
                if client.connect_ex((host, port)) == 0:
                    break
            time.sleep(0.1)
        extra = {"host": f"tcp://{host}", "port": port, "mp_transfer_mode": "lmcache_driven"}
        yield {f"lmcache.mp.{key}": value for key, value in extra.items()}
    finally:
        process.kill()
