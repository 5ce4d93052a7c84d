"""Runs every check and benchmark that needs a GPU, from this checkout and with no network.

The machine needs torch. The other dependencies may come as wheels in the folder of `--wheels`,
which `--pack` fills, for Python 3.12 on x86-64 Linux, on a machine that reaches an index.
"""

import argparse
import os
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
TARGET = "--python-version=3.12 --platform=manylinux_2_28_x86_64 --platform=manylinux2014_x86_64"
TESTS = [
    "tests/reference/test_copy_order.py",
    "tests/reference/test_faults_on_device.py",
    "tests/reference/test_flex_attention.py",
    "tests/reference/test_tensors.py",
]


def checks(device: str, workers: int, more: list[str]) -> dict[str, list[str]]:
    """On the CPU this is a rehearsal, with pages that fit any machine."""
    tiny = ["--layers=1", "--heads=1", "--head-dim=4", "--rounds=1"] * (device == "cpu")
    return {
        "bandwidth": ["tools/bandwidth.py", f"--device={device}", *tiny],
        "tests": ["-m", "pytest", "-q", *TESTS],
        "suite": ["-m", "kvconform", "run", f"--device={device}", f"-n{workers}", *more],
        "canary": ["tools/canary_on_device.py", device, *more],
    }


def carried_packages() -> list[str]:
    """What the project requires, except for torch."""
    required = metadata.requires("kvconform") or []
    return [line for line in required if "extra ==" not in line and not line.startswith("torch")]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to `kvconform run`."
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to use for this run")
    parser.add_argument("--pack", action="store_true", help="download the wheels, and run nothing")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1))
    arguments, more = parser.parse_known_args()
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if arguments.pack:
        if not arguments.wheels:
            parser.error("--pack needs --wheels")
        download = [*pip, "download", "--only-binary=:all:", f"--dest={arguments.wheels}"]
        return subprocess.call([*download, *TARGET.split(), *carried_packages()])

    with TemporaryDirectory() as site:
        if arguments.wheels:
            wheels = map(str, arguments.wheels.glob("*.whl"))
            install = [*pip, "install", "--no-index", "--no-deps", f"--target={site}", *wheels]
            if subprocess.call(install):
                return 2
        path = os.pathsep.join([str(ROOT / "conformance"), str(ROOT / "reference"), site])
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        lines, failed = [], False
        for name, command in checks(arguments.device, arguments.workers, more).items():
            start = time.monotonic()
            status = subprocess.call([sys.executable, *command], cwd=ROOT, env=environment)
            lines.append(f"{name}: exit {status} after {time.monotonic() - start:.0f} s")
            failed |= status != 0
    print(*lines, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
