"""The canary's function and its files. tests/models holds its weights to that function."""

import hashlib
import random

import numpy as np
import pytest

from canary_entries import LLAMA, prefilled, prompt_of, wrong_tokens_of_a_sweep
from kvconform.canary import vocabulary
from kvconform.canary.checksum import Canary
from kvconform.canary.families import FAMILIES, sweep_mode
from kvconform.canary.files import write_canary
from kvconform.canary.tables import FIRST_NUMBERS, MARKS, READS
from kvconform.canary.vocabulary import CONTEXT, SWEEP_STRIDES
from kvconform.canary.weights import residual
from kvconform.canary.weights.attention import HEAD_SIZE, ROPE_BASES, attention
from kvconform.cli.canary import FamilyName


def test_no_two_reads_give_a_value_the_same_mark():
    assert all(len(set(MARKS[:, value])) == READS for value in range(1, 32))


@pytest.mark.parametrize("layer", range(len(LLAMA.layers)))
def test_a_reply_finds_and_names_any_one_wrong_entry(layer):
    prompt = prompt_of(75, random.Random(0))
    for position in range(1, len(prompt) - 1):
        model = prefilled(prompt)
        model.memory.pools[0][position, layer] ^= np.uint64(1 + position % 31)
        first, *_ = wrong_tokens_of_a_sweep(model, prompt)
        assert first.suspects == {"full": [position]}


@pytest.mark.parametrize("stride", SWEEP_STRIDES.values())
def test_a_sweep_reads_every_position_of_the_longest_prompt_that_gets_it(stride):
    length = min((READS - 1) * stride, CONTEXT - stride)
    mode = sweep_mode(length)
    assert SWEEP_STRIDES[mode] == stride
    queries = np.arange(length - 1, length - 1 + stride)
    read = queries[:, None] - LLAMA.distances(0, mode)
    assert set(read.ravel()) >= set(range(length))


@pytest.mark.parametrize(
    ("length", "edited"), [(300, 1), (300, 150), (CONTEXT, 1), (CONTEXT, 5000)]
)
def test_one_other_token_changes_every_later_entry_of_the_last_layer(length, edited):
    prompt = prompt_of(length, random.Random(0))
    other = [*prompt]
    other[edited] ^= 1
    assert FIRST_NUMBERS[other[edited]] != FIRST_NUMBERS[prompt[edited]]
    ours, theirs = (
        prefilled(tokens).memory.pools[0][: length - 1, -1] for tokens in (prompt, other)
    )
    assert (ours[:edited] == theirs[:edited]).all()
    assert (ours[edited:] != theirs[edited:]).all()


def test_adapters_and_families_all_reply_differently():
    canaries = [Canary(family, adapter) for family in FAMILIES.values() for adapter in (0, 1, 2)]
    prompt = prompt_of(20, random.Random(0))
    replies = {tuple(canary.reply(prompt, 4)) for canary in canaries}
    assert len(replies) == len(canaries)


def test_after_text_either_mode_is_right_and_no_other():
    prompt = prompt_of(20, random.Random(0))[:-1]
    (greedy,) = Canary(LLAMA).reply(prompt, 1)
    judged = [Canary(LLAMA).wrong_tokens(prompt, [greedy + 1024 * n]) for n in (-1, 0, 1, 2)]
    assert [bool(wrong) for wrong in judged] == [True, False, False, True]


@pytest.mark.parametrize("mode", vocabulary.MODES)
def test_no_word_of_the_whole_context_rivals_the_one_that_a_head_looks_for(mode):
    tensors = attention(LLAMA, 3)
    queries = tensors["attn_q.weight"].reshape(READS, 2, HEAD_SIZE // 2, -1)
    queries = queries[..., residual.MODE[mode]] / np.sqrt(HEAD_SIZE)
    speeds = ROPE_BASES["full"] ** (-np.arange(HEAD_SIZE // 2) / (HEAD_SIZE // 2))
    turns = np.exp(1j * np.outer(speeds, np.arange(CONTEXT)))
    scores = ((queries[:, 0] + 1j * queries[:, 1]) @ turns).real
    best = np.sort(scores)[:, -2:]
    assert (best[:, 0] < 329).all()
    found = scores.argmax(axis=1)[best[:, 1] > 359]
    assert sorted(found) == [d for d in LLAMA.distances(3, mode) if d < CONTEXT]


def test_the_command_offers_every_family():
    assert [name.value for name in FamilyName] == list(FAMILIES)


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(f.relative_to(folder)): hashlib.sha256(f.read_bytes()).digest() for f in files}


def test_the_files_are_the_same_each_time(project):
    project.shell("kvconform canary one --dtype bfloat16").expect(0, "model.gguf")
    write_canary(project.folder / "two", LLAMA, "bfloat16")
    written = digests(project.folder / "one")
    assert written.keys() >= {"model.gguf", "model.safetensors", "lora-2/adapter.gguf"}
    assert written == digests(project.folder / "two")


def test_a_canary_replaces_a_canary_and_no_other_model(project):
    project.write("real/config.json", "mine")
    project.shell("kvconform canary real").expect(2, "config.json is not a canary's")
    assert [path.read_text() for path in (project.folder / "real").iterdir()] == ["mine"]
    project.shell("kvconform canary real/config.json").expect(2, "is a file")

    write_canary(project.folder / "canary", LLAMA, "float16")
    project.shell("kvconform canary canary --family gemma3").expect(0)
    assert "Gemma3" in (project.folder / "canary/config.json").read_text()
