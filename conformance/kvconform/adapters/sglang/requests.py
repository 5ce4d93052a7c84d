"""From the suite's request to SGLang's."""

from array import array
from copy import copy
from hashlib import sha256
from typing import Any

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.sampling.sampling_params import SamplingParams

from kvconform.adapters import unique_id
from kvconform.adapters.sglang import release
from kvconform.protocol import Request

SAMPLING = SamplingParams(max_new_tokens=2**30, ignore_eos=True)
SAMPLING.normalize(tokenizer=None)


def token_array(tokens: list[int]) -> "array[int]":
    """Return the signed array that SGLang takes. An unsigned one fills three times as fast."""
    unsigned, signed = array("Q"), array("q")
    unsigned.fromlist(tokens)
    signed.frombytes(memoryview(unsigned).cast("B"))
    return signed


def _identity(digest: bytes) -> bytes:
    """Return the 32 bytes by which SGLang identifies a media item.

    A digest of that size is passed as it is. To hash it would hide that SGLang ignores some bytes.
    """
    return digest if len(digest) == sha256().digest_size else sha256(digest).digest()


def translate(request: Request) -> Any:
    tokens = token_array(request.tokens)
    items = []
    # SGLang keys media by putting ids that it derives from their identity in their place.
    for media in request.media:
        item = release.request_types.MultimodalDataItem(
            modality=release.request_types.Modality.IMAGE, offsets=[(media.start, media.stop - 1)]
        )
        padding = release.identify(item, _identity(media.digest), media.stop - media.start)
        tokens[media.start : media.stop] = array("q", padding)
        items.append(item)
    lora = request.scope.lora_id
    translated = Req(
        unique_id(request.id),
        "",
        tokens,
        copy(SAMPLING),
        lora_id=None if lora is None else str(lora),
        **{release.SALT: request.scope.salt},
    )
    if items:
        release.attach_media(translated, items)
    return translated
