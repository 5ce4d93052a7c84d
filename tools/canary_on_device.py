"""Serves the canary from kvref's tensors, and tests that server: `DEVICE [ARGS]`.

The pool is small and has a host tier, so that the replies depend on every kind of copy.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from loopback import HOST, server

SERVE = Path(__file__).resolve().parents[1] / "examples" / "server" / "serve.py"
FAMILY = "gemma3"
CACHE = {"host_cache_size": 2**22}


def main(device: str, *arguments: str) -> int:
    command = [sys.executable, str(SERVE), f"--device={device}", "--port={port}"]
    command += [f"--family={FAMILY}", f"--cache={json.dumps(CACHE)}"]
    with TemporaryDirectory() as folder, server(command, folder) as port:
        run = [sys.executable, "-m", "kvconform", "run", f"--impl=http://{HOST}:{port}"]
        return subprocess.call([*run, *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
