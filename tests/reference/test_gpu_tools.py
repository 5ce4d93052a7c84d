"""The tools that a GPU runs, rehearsed on the CPU."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from packaging.requirements import Requirement

from gpu import carried_packages, checks
from kvconform.adapters.kvref.batching import Batching
from kvconform.adapters.kvref.manager import Manager
from kvconform.protocol import Layer, Setup

ROOT = Path(__file__).parents[2]


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_bandwidth_tool_measures_both_ways_and_the_overlap():
    ran = run(*checks("cpu", 1, [])["bandwidth"])
    firsts = [line.split()[0] for line in ran.stdout.splitlines()]
    assert (ran.returncode, firsts) == (0, ["offload", "onboard", "step", "step"])


def test_bandwidth_tool_names_a_missing_device():
    ran = run(*checks("cuda:99", 1, [])["bandwidth"])
    assert (ran.returncode, "CUDA devices" in ran.stderr) == (2, True)


def test_canary_is_served_from_the_managers_tensors():
    ran = run(*checks("cpu", 1, ["--shard=1/12"])["canary"])
    assert (ran.returncode, "PASS" in ran.stdout) == (0, True), ran.stdout + ran.stderr


def test_wheels_that_are_carried_cover_what_a_run_imports():
    names = {Requirement(line).name for line in carried_packages()}
    assert names >= {"pytest-xdist", "httpx2", "numpy"}
    assert names.isdisjoint({"torch", "matplotlib"})


def test_batched_access_fetches_a_layer_once_between_two_calls(monkeypatch):
    setup = Setup({"kv_cache_config": {"tokens_per_block": 4, "max_tokens": 16}}, [Layer()])
    manager, asked = Batching(Manager(setup)), []
    words = Manager.words
    monkeypatch.setattr(Manager, "words", lambda *given: asked.append(given) or words(*given))
    for plane, value in (0, 7), (1, 8), (0, 2**63):
        manager.write(0, plane, np.array([5]), np.array([value], np.uint64))
        assert manager.read(0, plane, np.array([5])) == value
    assert len(asked) == 1
    manager.reserve({})
    assert [manager.read(0, plane, np.array([5])) for plane in (0, 1)] == [2**63, 8]
    assert len(asked) == 3
