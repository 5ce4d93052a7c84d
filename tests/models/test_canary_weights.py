"""Run by transformers, the canary's weights give the tokens that its integer function gives."""

import os
import random

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvconform.canary import vocabulary
from kvconform.canary.checksum import Canary
from kvconform.canary.families import FAMILIES
from kvconform.canary.files import write_canary

LEAST_MARGIN = 25
"""In nats, between a right token and any wrong one."""


def tokens_of(length):
    """A start token, and then random words of every mode."""
    return [vocabulary.STARTS[7], *random.Random(0).choices(vocabulary.WORDS, k=length - 1)]


def check(model, canary, tokens):
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    best = logits.topk(3)
    assert best.indices[:, 0].tolist() == canary.next_tokens(tokens).tolist()
    choices = [len(vocabulary.modes_after(vocabulary.mode_of(token))) for token in tokens]
    best_wrong = best.values[range(len(tokens)), choices]
    assert (best.values[:, 0] - best_wrong).min() > LEAST_MARGIN


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_position_is_right(tmp_path, family, dtype):
    write_canary(tmp_path, family, dtype)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    assert model.dtype == getattr(torch, dtype)
    check(model, Canary(family), tokens_of(400))

    adapter = 1 if dtype == "float32" else 2
    adapted = PeftModel.from_pretrained(model, tmp_path / f"lora-{adapter}")
    check(adapted, Canary(family, adapter), tokens_of(50))


def test_text_and_chats_carry_exact_ids(tmp_path):
    write_canary(tmp_path, FAMILIES["llama"], "bfloat16")
    tokenizer, tokens = AutoTokenizer.from_pretrained(tmp_path), list(range(vocabulary.SIZE))
    text = vocabulary.as_text(tokens)
    assert tokenizer(text)["input_ids"] == tokens
    assert tokenizer.apply_chat_template([{"role": "user", "content": text}])["input_ids"] == tokens
    assert tokenizer.decode(tokens) == text


@pytest.mark.skipif("KVCONFORM_WHOLE_CONTEXT" not in os.environ, reason="takes minutes on a CPU")
def test_every_position_of_the_whole_context_is_right(tmp_path):
    write_canary(tmp_path, FAMILIES["llama"], "bfloat16")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    check(model, Canary(FAMILIES["llama"]), tokens_of(vocabulary.CONTEXT))
