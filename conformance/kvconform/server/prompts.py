"""Builds prompts from pieces, and draws their tokens."""

import random
from collections import defaultdict

from kvconform.canary import vocabulary
from kvconform.canary.checksum import Canary
from kvconform.canary.families import sweep_mode
from kvconform.canary.vocabulary import MODES_AFTER_TEXT, PAYLOADS, SWEEP_STRIDES, TEXT_MODE, word
from kvconform.server.scenario import Piece, Prompt, Request, length_of

QUESTION: Prompt = (Piece(kind="question"),)


def text(name: str, length: int, skip: int = 0) -> Prompt:
    return (Piece(kind="text", name=name, length=length, skip=skip),) if length else ()


def reply(length: int) -> Prompt:
    return (Piece(kind="reply", length=length),) if length else ()


def opening(name: str, length: int) -> Prompt:
    """A prompt of `length` tokens: the one that every prompt begins with, then the named text."""
    return text(name, length - 1)


def asking(name: str, length: int) -> Prompt:
    """A prompt of this length that ends in a question."""
    return opening(name, length - 1) + QUESTION


def cut(prompt: Prompt, length: int) -> Prompt:
    """The first `length` tokens of a prompt, counting the one that every prompt begins with."""
    pieces, left = [], length - 1
    for piece in prompt:
        if left > 0:
            pieces.append(piece.model_copy(update={"length": min(piece.length, left)}))
        left -= piece.length
    return tuple(pieces)


def fork(prompt: Prompt, at: int, name: str, tail: int = 1) -> Prompt:
    """The first `at` tokens of a prompt, then `tail` words of the named text, then a question."""
    return cut(prompt, at) + text(name, tail) + QUESTION


def answered(prompt: Prompt) -> Prompt:
    """The prompt, followed by a reply of the default length."""
    return prompt + reply(sweep_length(prompt))


def sweep_length(prompt: Prompt) -> int:
    """How many tokens of reply it takes to read every position in reach of the prompt's mode."""
    for index, piece in reversed(list(enumerate(prompt))):
        if piece.kind == "question":
            return SWEEP_STRIDES[sweep_mode(length_of(prompt[: index + 1]))]
        if piece.kind == "text":
            break
    return 1 + SWEEP_STRIDES[MODES_AFTER_TEXT[0]]


class Texts:
    """The tokens for one run of a scenario. They are unseeded, so no server has them cached."""

    def __init__(self) -> None:
        self._question = random.randrange(PAYLOADS)
        self._words: dict[str, list[int]] = defaultdict(list)
        self._replies: dict[tuple[Canary, tuple[int, ...]], list[int]] = defaultdict(list)

    def tokens_of(self, request: Request, canary: Canary) -> list[int]:
        tokens = [vocabulary.STARTS[request.start]]
        for piece in request.prompt:
            if piece.kind == "text":
                tokens += self._text(piece.name, piece.skip + piece.length)[piece.skip :]
            elif piece.kind == "question":
                mode = sweep_mode(len(tokens) + piece.length)
                tokens += [word(mode, self._question)] * piece.length
            else:
                tokens += self._reply(tokens, piece.length, canary)
        return tokens

    def _text(self, name: str, length: int) -> list[int]:
        words = self._words[name]
        words += [word(TEXT_MODE, random.randrange(PAYLOADS)) for _ in range(len(words), length)]
        return words[:length]

    def _reply(self, prompt: list[int], length: int, canary: Canary) -> list[int]:
        known = self._replies[canary, tuple(prompt)]
        known += canary.reply(prompt + known, length - len(known))
        return known[:length]
