"""Spoils single entries of the canary's cache, and counts those that a sweep finds and names."""

import random
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "server"))

from paged_canary import PagedCanary

from kvconform.canary import vocabulary
from kvconform.canary.checksum import Canary, WrongToken
from kvconform.canary.families import FAMILIES, sweep_mode
from kvconform.canary.vocabulary import PAYLOADS, SWEEP_STRIDES, TEXT_MODE, word
from kvconform.protocol import Group, Layout, Pool

LLAMA = FAMILIES["llama"]
TRIALS = {256: 300, 4096: 100}
_DIFFERING_TOKENS = 16


def prompt_of(length: int, draw: random.Random) -> list[int]:
    words = [word(TEXT_MODE, draw.randrange(PAYLOADS)) for _ in range(length - 2)]
    return [vocabulary.STARTS[0], *words, word(sweep_mode(length), 0)]


def prefilled(prompt: list[int]) -> PagedCanary:
    """A model that has computed all but the prompt's last token. Position n is in slot n."""
    layout = Layout(1, [Pool(2 * len(prompt), 1)], [Group(range(len(LLAMA.layers)), pool=0)])
    manager: Any = SimpleNamespace(layout=lambda: layout, slots=lambda _, __, *to: np.arange(*to))
    model = PagedCanary(LLAMA, manager)
    model.forward("", prompt, range(len(prompt) - 1), 0)
    return model


def wrong_tokens_of_a_sweep(model: PagedCanary, prompt: list[int]) -> list[WrongToken]:
    tokens, mode = list(prompt), vocabulary.mode_of(prompt[-1])
    for _ in range(SWEEP_STRIDES[mode]):
        tokens.append(word(mode, model.forward("", tokens, range(len(tokens) - 1, len(tokens)), 0)))
    return Canary(LLAMA).wrong_tokens(prompt, tokens[len(prompt) :])


def trial(length: int, source: str, draw: random.Random) -> tuple[bool, bool]:
    """Whether the wrong entry was found, and whether its position was named."""
    prompt, other = prompt_of(length, draw), prompt_of(length, draw)
    if source == "stale":
        other[_DIFFERING_TOKENS:] = prompt[_DIFFERING_TOKENS:]
    position = draw.randrange(_DIFFERING_TOKENS, length - 1)
    model = prefilled(prompt)
    model.memory.pools[0][position] = prefilled(other).memory.pools[0][position]
    wrong = wrong_tokens_of_a_sweep(model, prompt)
    return bool(wrong), bool(wrong) and wrong[0].suspects == {"full": [position]}


def main() -> None:
    draw = random.Random(0)
    for length, count in TRIALS.items():
        for source in ("foreign", "stale"):
            found, named = np.sum([trial(length, source, draw) for _ in range(count)], axis=0)
            print(f"{length} tokens, {source}: {found} of {count} found, {named} named")


if __name__ == "__main__":
    main()
