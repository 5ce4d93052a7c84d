"""The canary's tokens. An id is a group of 1,024, and a payload of ten bits within that group.

Group 0 has the tokens that tokenizers need, and those that begin a prompt. The tokens of the other
groups are words. Each such group is a mode, which decides where the word's attention looks.
"""

from collections.abc import Iterable

CONTEXT = 32_768
PAYLOADS = 1024

BYTES = range(256)
"""These come first, as some servers end a Gemma's reply at id 106, whatever the model says."""
UNKNOWN, BOS, EOS = 256, 257, 258
STARTS = range(512, PAYLOADS)
"""Every prompt begins with one of these, and has only words after it."""

TEXT_MODE = 0
"""The mode of a prompt's words. Each folds all that comes before it into its own entries."""
SWEEP_STRIDES = {1: 5, 2: 19, 3: 71, 4: 277, 5: 2203}
"""The modes of a reply's words. Their heads look this far apart, so that a reply of as many tokens
reads every position in their reach. Each is a prime, to fall in step with no block size."""
MODES = (TEXT_MODE, *SWEEP_STRIDES)
MODES_AFTER_TEXT = (1, 2)
"""The canary prefers the first by a little. Here alone it has a choice, so samples can differ."""

SIZE = PAYLOADS * (1 + len(MODES))
WORDS = range(PAYLOADS, SIZE)

CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"

_FIRST_CHARACTER = 0x4E00
"""From here on Unicode has 20,992 characters that no normalisation changes."""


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
