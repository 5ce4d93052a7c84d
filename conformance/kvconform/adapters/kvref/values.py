"""The protocol's values in kvref's terms, and back."""

from collections.abc import Sequence

import kvref
from kvconform import protocol
from kvref.layers import Kind

_COUNTERS = [name for name in vars(protocol.Stats()) if hasattr(kvref.Stats(), name)]


def to_layer(layer: protocol.Layer, setup: protocol.Setup) -> kvref.Layer:
    kind: Kind
    match layer.kind:
        case "full":
            kind = kvref.FullAttention()
        case "window" if layer.is_cached:
            kind = kvref.SlidingWindow(layer.window, layer.sinks)
        case "window":
            kind = kvref.UncachedWindow(layer.window)
        case "recurrent":
            kind = kvref.Recurrent()
        case "compressed":
            kind = kvref.Compressed(layer.ratio)
    # Four float16 values make the eight bytes of a slot.
    heads = heads_in_a_slot(setup)
    padding = 2 * setup.tokens_per_block if kind.is_recurrent and setup.padded_states else 1
    return kvref.Layer(
        kind,
        heads=padding * heads * layer.heads,
        head_dim=4 // heads,
        planes=layer.planes,
        tokens_per_block=layer.tokens_per_block or None,
        is_draft=layer.is_draft,
    )


def heads_in_a_slot(setup: protocol.Setup) -> int:
    return 2 if setup.other_layout else 1


def from_stats(stats: kvref.Stats) -> protocol.Stats:
    return protocol.Stats(**{name: getattr(stats, name) for name in _COUNTERS})


def from_identity(
    scope: kvref.ReuseScope, media: Sequence[kvref.Media]
) -> tuple[protocol.Scope, list[protocol.Media]]:
    salt = None if scope.salt is None else str(scope.salt)
    items = [protocol.Media(item.start, item.stop, item.digest) for item in media]
    return protocol.Scope(scope.lora_id, salt), items


def to_scope(scope: protocol.Scope) -> kvref.ReuseScope:
    return kvref.ReuseScope(scope.lora_id, scope.salt)


def to_media(media: Sequence[protocol.Media]) -> list[kvref.Media]:
    return [kvref.Media(item.start, item.stop, item.digest) for item in media]
