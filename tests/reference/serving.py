"""Drives kvref alone, with each token's id stored as its own KV."""

import numpy as np
import pytest
import torch

import kvref

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
FULL = (kvref.FullAttention(),)
ARGUMENTS = "tensors", "device", "model", "lora_name", "rank", "allgather", "connector"


def make(layers=FULL, *, block=4, pages=16, policy="all_reusable", plain=False, **settings):
    """`settings` are keys of `kv_cache_config`, or else arguments of the manager."""
    own = {key: settings.pop(key) for key in ARGUMENTS if key in settings}
    llm_args = {key: settings.pop(key) for key in ("kv_connector_config",) if key in settings}
    llm_args["kv_cache_config"] = {
        "tokens_per_block": block,
        "max_tokens": pages * block,
        "dtype": "float32",
        "block_reuse_config": {"policy": policy},
        **settings,
    }
    shapes = [kvref.Layer(kind, head_dim=1, planes=1) for kind in layers]
    manager = kvref.PlainManager if plain else kvref.KVCacheManager
    return manager(llm_args, shapes, **{"tensors": False, "device": "cpu", **own})


def prefill(manager, name, tokens, **details):
    """Admits a prompt and reports it as computed, without writing any KV. Returns its steps."""
    position, steps = manager.admit(name, tokens, **details), []
    while position < len(tokens):
        steps.append(manager.reserve({name: len(tokens)}))
        manager.computed(steps[-1])
        position = steps[-1].granted[name].stop
    return steps


def forward(manager, name, tokens, span):
    """Returns work that writes the span and gives what the request's first layer then holds."""
    slots = manager.storage.upload(manager.slots(name, 0, 0, span.stop))
    pages = manager.storage.kv(0)[:, 0, :, 0, 0]
    rows, columns = slots // pages.shape[1], slots % pages.shape[1]
    values = manager.storage.upload(np.array(tokens[span.start : span.stop])).to(pages.dtype)

    def work():
        pages[rows[span.start :], columns[span.start :]] = values
        return pages[rows, columns]

    return work


def serve(manager, name, tokens, kv=None, **details):
    """Runs a prompt with tensors, checks what it reads, and returns where its step began.

    `kv` stands in for the tokens' ids, as other weights would give other values.
    """
    kv = list(kv or tokens)
    manager.admit(name, tokens, **details)
    while not (step := manager.reserve({name: len(tokens)})).granted:
        manager.computed(step)
    assert forward(manager, name, kv, step.granted[name])().tolist() == kv
    manager.computed(step)
    manager.release(name)
    return step.granted[name].start
