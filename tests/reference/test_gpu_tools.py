"""The tools that a GPU runs, rehearsed on the CPU."""

import subprocess
import sys
from pathlib import Path

from gpu import checks

ROOT = Path(__file__).parents[2]


def bandwidth(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_bandwidth_tool_measures_both_ways_and_the_overlap():
    ran = bandwidth(*checks("cpu", 1, [])["bandwidth"])
    firsts = [line.split()[0] for line in ran.stdout.splitlines()]
    assert (ran.returncode, firsts) == (0, ["offload", "onboard", "step", "step"])


def test_bandwidth_tool_names_a_missing_device():
    ran = bandwidth(*checks("cuda:99", 1, [])["bandwidth"])
    assert (ran.returncode, "CUDA devices" in ran.stderr) == (2, True)
