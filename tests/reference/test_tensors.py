"""Pool sizes, data types, and the tables that kernels take. On CUDA too, where there is one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from serving import make, prefill, serve

import kvref
from kvref.config import KvCacheConfig
from kvref.sizing import make_groups

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
LAYERS = [kvref.Layer(heads=2, head_dim=8)] * 3
BLOCK_ELEMENTS = 3 * 2 * 2 * 8 * 16


@pytest.mark.parametrize(
    ("settings", "free_blocks", "pages"),
    [
        ({}, 100, 90),
        ({"free_gpu_memory_fraction": 0.5}, 100, 50),
        ({"dtype": "fp8", "free_gpu_memory_fraction": 0.5}, 100, 100),
        ({"max_tokens": 16 * 7 + 1}, 100, 8),
        ({"max_tokens": 10**6, "max_gpu_total_bytes": 2 * BLOCK_ELEMENTS * 5 + 1}, 100, 5),
    ],
)
def test_tightest_cap_sizes_the_pool(settings, free_blocks, pages):
    config = KvCacheConfig(tokens_per_block=16, **settings)
    (group,) = make_groups(config, LAYERS, 2 * BLOCK_ELEMENTS * free_blocks, [])
    assert group.pool.size == pages


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float16", torch.float16), ("bfloat16", torch.bfloat16), ("fp8", torch.float8_e4m3fn)],
)
def test_pages_survive_a_round_trip_through_the_host(device, name, dtype):
    cache = {"tokens_per_block": 16, "max_tokens": 64, "dtype": name, "host_cache_size": 2**20}
    manager = kvref.KVCacheManager({"kv_cache_config": cache}, LAYERS, device=device)
    kv = manager.storage.kv(2)
    assert (kv.shape, kv.dtype, kv.device.type) == ((4, 2, 16, 2, 8), dtype, device)

    def own_bytes():
        pages = torch.from_numpy(manager.slots("a", 0, 0, 32)[::16] // 16)
        return manager.storage.rows(0)[pages].clone()

    prefill(manager, "a", range(32))
    manager.storage.rows(0).random_(0, 256)
    before = own_bytes()
    manager.suspend("a")
    prefill(manager, "b", range(100, 164))
    manager.storage.rows(0).zero_()
    manager.release("b")
    manager.append({"a": 1})
    assert manager.reserve({"a": 1}).granted
    assert torch.equal(own_bytes(), before)


@pytest.mark.parametrize("device", DEVICES)
def test_tables_are_device_tensors_in_the_kernels_layout(device):
    manager = make([kvref.SlidingWindow(4)], tensors=True, device=device)
    prefill(manager, "old", range(12))
    manager.append({"old": 12})
    manager.admit("new", range(50, 56))
    step = manager.reserve({"new": 6, "old": 1})
    table, slots = manager.block_table(step), manager.slot_mapping(step)
    assert (table.dtype, table.shape, table.device.type) == (torch.int32, (2, 4), device)
    assert (slots.dtype, slots.device.type) == (torch.int64, device)
    places = [(0, position) for position in range(6)] + [(1, 12)]
    assert slots.tolist() == [int(table[row, p // 4]) * 4 + p % 4 for row, p in places]
    assert table[1, :2].tolist() == table[0, 2:].tolist() == [0, 0]


@needs_cuda
def test_a_step_never_synchronises_the_host():
    manager = make(pages=4, tensors=True, device="cuda", host_cache_size=2**20)
    for name in range(2):
        serve(manager, name, list(range(100 * name, 100 * name + 14)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert manager.admit("again", range(15)) == 14
        step = manager.reserve({"again": 1})
        manager.block_table(step)
        manager.slot_mapping(step)
        manager.computed(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.copies


def test_bandwidth_tool_runs_and_names_a_missing_device():
    tool = [sys.executable, Path(__file__).parents[2] / "tools" / "bandwidth.py", "--pages=2"]
    ran = subprocess.run([*tool, "--device=cpu"], capture_output=True, text=True, check=True)
    assert [line.split()[0] for line in ran.stdout.splitlines()] == ["offload", "onboard"]
    missing = subprocess.run([*tool, "--device=cuda:99"], capture_output=True, text=True)
    assert (missing.returncode, "CUDA devices" in missing.stderr) == (2, True)


def test_asking_the_suite_for_a_missing_device_gives_no_verdict(project):
    project.command("run", "--device=cuda:99").expect(2, "CUDA devices")
