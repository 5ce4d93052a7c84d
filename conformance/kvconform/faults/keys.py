"""Keys that take different prefixes for the same."""

from dataclasses import replace
from functools import reduce
from itertools import permutations

from kvconform import protocol
from kvconform.faults.bases import Rekeyed, RemembersPreemptions
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Reason, Scope, Setup
from kvref.request import Request


@fault(
    "K1",
    "SCOPE-1",
    "near_scopes_share_only_when_equal[scopes=lora,block=4,partial=on]",
    "vllm#3264",
)
class KeyOmitsTheAdapter(Rekeyed):
    """The LoRA id is no part of the key."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        return replace(request, scope=replace(request.scope, lora_id=None))


@fault(
    "adapter-zero-is-none",
    "SCOPE-1",
    "near_scopes_share_only_when_equal[scopes=lora,block=4,partial=on]",
)
class AdapterZeroIsNone(Rekeyed):
    """LoRA id 0 is taken for no adapter."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        return replace(request, scope=Scope(request.scope.lora_id or None, request.scope.salt))


@fault(
    "salt-is-truncated",
    "SCOPE-1",
    "near_scopes_share_only_when_equal[scopes=long-salt,block=4,partial=on]",
)
class SaltIsTruncated(Rekeyed):
    """Only the first 1,024 characters of a salt count."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        salt = request.scope.salt
        return replace(request, scope=replace(request.scope, salt=salt and salt[:1024]))


@fault(
    "preemption-drops-the-scope",
    "SCOPE-2",
    "scopes_stay_apart_when_they_compute_together[scopes=salt,block=1,chunk=short]",
)
class PreemptionDropsTheScope(RemembersPreemptions, Rekeyed):
    """A preempted request comes back without its scope."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        return replace(request, scope=Scope()) if request.id in self.preempted else request


@fault(
    "K5",
    "MEDIA-1",
    "images_behind_equal_placeholders[block=4,edge=0,blocks=2,partial=on]",
    "TensorRT-LLM#12306, LMCache#690",
)
class KeyOmitsMedia(Rekeyed):
    """Media is keyed by its placeholder tokens alone."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        return replace(request, media=())


@fault(
    "key-has-only-the-first-image",
    "MEDIA-1",
    "several_images_in_one_prompt[block=4,gap=0,policy=per_request]",
)
class KeyHasOnlyTheFirstImage(Rekeyed):
    """Images after a prompt's first are no part of the key."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        return replace(request, media=request.media[:1])


@fault("decode-keys-omit-media", "MEDIA-1", "image_in_the_block_that_decode_completes[block=4]")
class DecodeKeysOmitMedia(Hooked):
    """A block that decode completes is keyed by its tokens alone."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        if end > request.prompt_length:
            start = request.prompt_length // self.block * self.block
            request.symbols = {at: symbol for at, symbol in request.symbols.items() if at < start}
        super().commit(request, end, copy_tail=copy_tail)


@fault(
    "keys-are-kept-by-id",
    "REUSE-1",
    "released_id_is_used_for_another_prompt[block=1,reason=aborted]",
)
class KeysAreKeptById(Rekeyed):
    """A request's keys outlive it, and serve the next request with its id."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._earlier: dict[str, list[int]] = {}

    def inherits(self, old: list[int], new: list[int]) -> bool:
        return True

    def release(self, request: str, reason: Reason) -> None:
        self._earlier[request] = self.live[request].tokens.tolist()
        super().release(request, reason)

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        old, new = self._earlier.get(request.id, []), request.tokens
        if not self.inherits(old, new):
            return request
        return replace(request, tokens=old[: len(new)] + new[len(old) :])


@fault(
    "K6",
    "REUSE-6",
    "sampled_token_is_dropped_and_replaced[block=4,partial=on]",
    "vllm#49377, vllm#49449",
)
class KeysOutliveATruncation(KeysAreKeptById):
    """The key of a block that a sampled token completed stays when that token is replaced."""

    def inherits(self, old: list[int], new: list[int]) -> bool:
        return len(old) % self.block == 0 and old[:-1] == new[: len(old) - 1]


@fault("tail-is-padded", "REUSE-1", "padding_is_not_a_token[block=4,partial=on]")
class TailIsPadded(Hooked):
    """A finished request's partial block is keyed as a whole one that ends in zeros."""

    def release(self, request: str, reason: Reason) -> None:
        live = self.live[request]
        padding = -live.history % self.block
        if padding and self.commit_end(live, closing=True) == len(live.tokens):
            live.tokens.extend([0] * padding)
            self.commit(live, len(live.tokens), copy_tail=False)
        super().release(request, reason)


class WeakKeys(Rekeyed):
    """Takes a prefix for the first one that had the same key."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._prefixes: dict[tuple[int, int], list[int]] = {}

    def key(self, parent: int, block: list[int]) -> int:
        return hash((parent, *block))

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        tokens, key = list(request.tokens), 0
        for end in range(self.block, len(tokens) + 1, self.block):
            key = self.key(key, request.tokens[end - self.block : end])
            first = self._prefixes.setdefault((end, key), tokens)
            if first is not tokens:
                tokens[:end] = first[:end]
        return replace(request, tokens=tokens)


@fault(
    "key-omits-the-parent",
    "REUSE-1",
    "equal_block_after_another_prefix_is_no_hit[block=4,partial=on]",
)
class KeyOmitsTheParent(WeakKeys):
    """A block's key is its tokens and its position, whatever came before."""

    def key(self, parent: int, block: list[int]) -> int:
        return super().key(0, block)


@fault("key-omits-the-last-token", "REUSE-1", "one_changed_token_ends_the_hit[block=4,partial=on]")
class KeyOmitsTheLastToken(WeakKeys):
    """The last token of a block is no part of its key."""

    def key(self, parent: int, block: list[int]) -> int:
        return super().key(parent, block[:-1])


@fault("key-is-a-sum", "REUSE-1", "blocks_that_weak_keys_confuse[block=4]")
class KeyIsASum(WeakKeys):
    """A block's key is the sum of its tokens."""

    def key(self, parent: int, block: list[int]) -> int:
        return super().key(parent, [sum(block)])


@fault("key-has-24-bits-a-token", "REUSE-1", "blocks_that_weak_keys_confuse[block=4]")
class KeyHasThreeBytesAToken(WeakKeys):
    """Token ids lose their top byte."""

    def key(self, parent: int, block: list[int]) -> int:
        return super().key(parent, [token % 2**24 for token in block])


@fault("key-is-a-polynomial", "REUSE-1", "thue_morse_prompts_do_not_collide[block=16]")
class KeyIsAPolynomial(WeakKeys):
    """The key is a rolling polynomial modulo 2**64."""

    def key(self, parent: int, block: list[int]) -> int:
        return reduce(lambda key, token: (key * 1_000_003 + token) % 2**64, block, parent)


@fault(
    "digest-is-cut-to-its-end",
    "MEDIA-1",
    "keys_that_differ_in_one_place[part=digest,block=4]",
    "LMCache#4783",
)
class DigestIsCutToItsEnd(Rekeyed):
    """Only the last two bytes of a media digest reach the key."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        return replace(request, media=[replace(m, digest=m.digest[-2:]) for m in request.media])


@fault(
    "key-omits-the-media-offset",
    "MEDIA-1",
    "several_images_in_one_prompt[block=4,gap=0,policy=per_request]",
    "vllm#36708",
)
class MediaOffsetNotInKey(Rekeyed):
    """A block's key says which media it has, and not where in the block they begin."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._first_seen: dict[object, list[protocol.Media]] = {}

    def _by_block(self, request: protocol.Request) -> dict[object, list[protocol.Media]]:
        blocks: dict[int, list[protocol.Media]] = {}
        for item in sorted(request.media, key=lambda item: item.start):
            blocks.setdefault(item.start // self.block, []).append(item)
        keyed: dict[object, list[protocol.Media]] = {}
        names: list[tuple[int, bytes, int]] = []
        for block, items in blocks.items():
            names += [(block, item.digest, item.stop - item.start) for item in items]
            prefix = tuple(request.tokens[: (block + 1) * self.block])
            keyed[request.scope, prefix, tuple(names)] = items
        return keyed

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        blocks = self._by_block(request).items()
        media = [item for key, items in blocks for item in self._first_seen.get(key, items)]
        return replace(request, media=media)

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        for key, items in self._by_block(request).items():
            self._first_seen.setdefault(key, items)
        return super().admit(request)


@fault(
    "adapters-share-a-prefix",
    "SCOPE-1",
    "near_scopes_share_only_when_equal[scopes=lora,block=4,partial=off]",
    "llama.cpp#26207",
)
class SharesAcrossAdapters(KeyOmitsTheAdapter):
    """Reuses a cached prefix whichever LoRA adapter it was computed with."""


@fault(
    "twins-tail-has-no-parent",
    "KV-1",
    "prompt_begins_with_the_tokens_of_a_later_block[edge=1,ended=off,together=on]",
)
class TwinsTailHasNoParent(Hooked):
    """The block after a prefix that two requests have computed at once passes for a first block."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        size = self.block
        others = [other for other in self.live.values() if other.history > 3 * size]
        for twin, other in permutations(others, 2):
            has_twin = twin.tokens[: 2 * size] == other.tokens[: 2 * size]
            if has_twin and request.tokens[:size] == twin.tokens[2 * size : 3 * size]:
                self.start_from(request, size, twin.table.up_to(3 * size)[:, 2:])
        return branch
