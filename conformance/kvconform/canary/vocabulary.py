"""The canary's tokens. An id is a group of 1,024, and a payload of ten bits within that group.

Group 0 has the tokens that tokenizers need, and those that begin a prompt. The tokens of the other
groups are words. Each such group is a mode, which decides where the word's attention looks.
"""

from collections.abc import Iterable

CONTEXT = 32_768
PAYLOADS = 1024

BYTES = range(256)
"""Byte tokens take the lowest ids, as some servers end any Gemma's reply at id 106."""
UNKNOWN, BOS, EOS = 256, 257, 258
STARTS = range(512, PAYLOADS)
"""Every prompt begins with one of these tokens, and has only words after it."""

TEXT_MODE = 0
"""The mode of a prompt's words, which makes a word's entries depend on the tokens before it."""
SWEEP_STRIDES = {1: 5, 2: 19, 3: 71, 4: 277, 5: 2203}
"""The modes of a reply's words, each with the distance between the positions that its heads read.

A reply of that many tokens reads every position in reach. The strides are primes, so that none
falls in step with a block size.
"""
MODES = (TEXT_MODE, *SWEEP_STRIDES)
MODES_AFTER_TEXT = (1, 2)
"""The modes that may follow a word in `TEXT_MODE`. The canary slightly prefers the first.

This is its only choice, and it lets samples differ.
"""

SIZE = PAYLOADS * (1 + len(MODES))
WORDS = range(PAYLOADS, SIZE)

CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"

_FIRST_CHARACTER = 0x4E00
"""From this code point on, Unicode has 20,992 characters that no normalisation changes."""


def word(mode: int, payload: int) -> int:
    return (1 + mode) * PAYLOADS + payload


def mode_of(token: int) -> int:
    return token // PAYLOADS - 1 if token in WORDS else TEXT_MODE


def modes_after(mode: int) -> tuple[int, ...]:
    return MODES_AFTER_TEXT if mode == TEXT_MODE else (mode,)


def as_text(tokens: Iterable[int]) -> str:
    """One character is one token, so an API for text carries exact ids."""
    return "".join(chr(_FIRST_CHARACTER + token) for token in tokens)


def as_tokens(text: str) -> list[int]:
    """A character that is no token of the canary's becomes `UNKNOWN`."""
    ids = (ord(character) - _FIRST_CHARACTER for character in text)
    return [token if 0 <= token < SIZE else UNKNOWN for token in ids]
