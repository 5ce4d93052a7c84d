"""The folder store: whatever happens to its files, a request gets a miss and never wrong data."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from serving import forward, make, serve

import kvref
from kvref.connectors import files
from kvref.connectors.folder import folder_config
from kvref.connectors.quota import Quota

PROMPT = list(range(1, 15))


def manager_on(folder, max_bytes=None, **settings):
    settings = {"model": "m", "tensors": True, **settings}
    return make(kv_connector_config=folder_config(folder, max_bytes), **settings)


def stored(folder):
    return sorted(path for path in folder.glob("*/??/*"))


def in_another_process(folder, before=""):
    call = f"serve(manager_on({str(folder)!r}), 0, PROMPT)"
    program = f"{before}\nfrom test_folder_connector import *\n{call}"
    return subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parent)


def test_processes_that_write_at_once_share_one_store(tmp_path):
    folder = tmp_path / "a store with spaces"
    writers = [in_another_process(folder) for _ in range(2)]
    assert [writer.wait(120) for writer in writers] == [0, 0]
    assert len(stored(folder)) == 3
    assert serve(manager_on(folder), "a", PROMPT) == 12


@pytest.mark.parametrize("other", [{"model": "other"}, {"dtype": "float16"}, {"block": 2}])
def test_another_model_or_layout_misses(tmp_path, other):
    serve(manager_on(tmp_path), "a", PROMPT)
    assert serve(manager_on(tmp_path, **other), "a", PROMPT) == 0


DAMAGE = {
    "truncated": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path, other: path.write_bytes(b""),
    "one bit": lambda path, other: path.write_bytes(path.read_bytes()[:-1] + b"\x01"),
    "another block": lambda path, other: path.write_bytes(other.read_bytes()),
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("victim", range(3))
def test_damaged_file_is_a_miss_and_is_replaced(tmp_path, damage, victim):
    serve(manager_on(tmp_path), "a", PROMPT)
    paths = stored(tmp_path)
    DAMAGE[damage](paths[victim], paths[victim - 1])
    assert serve(manager_on(tmp_path), "a", PROMPT) < 12
    assert serve(manager_on(tmp_path), "a", PROMPT) == 12


def test_file_that_vanishes_after_the_lookup_is_a_miss(tmp_path):
    serve(manager_on(tmp_path), "a", PROMPT)
    manager = manager_on(tmp_path)
    assert manager.admit("a", PROMPT) == 12
    stored(tmp_path)[0].unlink()
    manager.computed(lost := manager.reserve({"a": 14}))
    step = manager.reserve({"a": 14})
    assert (lost.granted, step.granted) == ({}, {"a": range(14)})
    assert forward(manager, "a", PROMPT, range(14))().tolist() == PROMPT


def test_full_disk_is_a_miss_with_one_warning(tmp_path, monkeypatch, caplog):
    def full(descriptor, mode):
        os.write(descriptor, b"half")
        os.close(descriptor)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fdopen", full)
        serve(manager_on(tmp_path), "a", PROMPT)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    assert ["No space left" in record.getMessage() for record in caplog.records] == [True]
    assert serve(manager_on(tmp_path), "a", PROMPT) == 0


def test_writer_killed_in_mid_save_is_a_miss(tmp_path):
    die = "import os; os.fdopen = lambda fd, mode: (os.write(fd, b'half'), os.kill(os.getpid(), 9))"
    assert in_another_process(tmp_path, f"import torch\n{die}").wait(120) == -signal.SIGKILL
    (draft,) = tmp_path.glob("*/unfinished/*")
    os.utime(draft, (0, 0))
    assert serve(manager_on(tmp_path), "a", PROMPT) == 0
    assert not draft.exists()


def test_full_store_evicts_the_tail_of_the_prompt_used_longest_ago(tmp_path):
    other, third = ([token + n for token in PROMPT] for n in (20, 40))
    serve(manager_on(tmp_path), "a", PROMPT)
    notes = stored(tmp_path)[0].with_name("notes.txt")
    limit = 8 * stored(tmp_path)[0].stat().st_size
    notes.write_text("not an entry")
    for prompt in other, PROMPT, third:
        serve(manager_on(tmp_path, limit), "a", prompt)
    hits = [manager_on(tmp_path).admit("a", prompt) for prompt in (PROMPT, other, third)]
    assert (hits, notes.exists()) == ([12, 8, 12], True)


def test_writers_of_several_models_keep_one_limit_together(tmp_path):
    def write(model):
        store = files.FileStore(tmp_path / f"v1-{model}", Quota(tmp_path, 2000))
        for number in range(100):
            store.write(f"{number:064x}.0", bytes(68))

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(4)))
    assert 1800 <= sum(path.stat().st_size for path in stored(tmp_path)) <= 2000


def test_store_comes_back_after_its_folder_is_removed(tmp_path, caplog):
    manager = manager_on(tmp_path / "store", 2**20)
    serve(manager, "a", PROMPT[::-1])
    shutil.rmtree(tmp_path / "store")
    serve(manager, "b", PROMPT)
    assert (serve(manager_on(tmp_path / "store"), "c", PROMPT), caplog.records) == (12, [])


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_files_have_the_mode_that_the_umask_allows(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        serve(manager_on(tmp_path, 2**20), "a", PROMPT)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*") if path.is_file()} == {mode}


def test_entry_that_cannot_be_opened_is_no_hit_and_gives_one_warning(tmp_path, caplog):
    serve(manager_on(tmp_path), "a", PROMPT)
    for path in stored(tmp_path):
        path.unlink()
        path.symlink_to(path)  # Root can read a file of any mode, but not this.
    manager = manager_on(tmp_path)
    assert [manager.admit(name, PROMPT) for name in "ab"] == [0, 0]
    assert ["cannot read KV" in record.getMessage() for record in caplog.records] == [True]


def test_step_that_never_ran_saves_nothing(tmp_path):
    manager = manager_on(tmp_path)
    manager.admit("a", PROMPT)
    manager.revert(manager.reserve({"a": 14}))
    manager.reserve({"a": 14})
    manager.release("a")
    manager.computed(kvref.Step({}))
    assert stored(tmp_path) == []


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"connector_module": "no_such_module"}, "no_such_module"),
        ({"connector_worker_class": "Nobody"}, "Nobody"),
        ({"server_url": "file:///tmp?max_bytes=1G"}, "a whole number"),
        ({"server_url": "redis://somewhere"}, "file:///"),
    ],
)
def test_bad_connector_config_names_its_cause(tmp_path, changes, phrase):
    with pytest.raises(kvref.InvalidSetupError, match=phrase):
        make(kv_connector_config=folder_config(tmp_path) | changes, tensors=True, model="m")


def test_store_needs_a_model_name(tmp_path):
    with pytest.raises(kvref.InvalidSetupError, match="names the weights"):
        manager_on(tmp_path, model=None)
