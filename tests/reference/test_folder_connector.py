"""The folder store: whatever happens to its files, a request gets a miss and never wrong data."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from serving import forward, make, serve

import kvref
from kvref.connectors import files
from kvref.connectors.folder import folder_config

PROMPT = list(range(1, 15))


def manager_on(folder, **settings):
    settings = {"model": "m", "tensors": True, **settings}
    return make(kv_connector_config=folder_config(folder), **settings)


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
        ({"server_url": "redis://somewhere"}, "file:///"),
    ],
)
def test_bad_connector_config_names_its_cause(tmp_path, changes, phrase):
    with pytest.raises(kvref.InvalidSetupError, match=phrase):
        make(kv_connector_config=folder_config(tmp_path) | changes, tensors=True, model="m")


def test_store_needs_a_model_name(tmp_path):
    with pytest.raises(kvref.InvalidSetupError, match="names the weights"):
        manager_on(tmp_path, model=None)
