"""How much of a match a manager's traits still require it to hit."""

from collections.abc import Iterable, Sequence

from kvconform.driver.config import Settings
from kvconform.protocol import Media


def splits_media(settings: Settings, media: Iterable[Media], length: int) -> bool:
    """Whether a hit of this length ends inside an item, while `hits_inside_media` is off."""
    is_inside = any(item.start < length < item.stop for item in media)
    return is_inside and not settings.traits.hits_inside_media


def required_whole_blocks(settings: Settings, media: Sequence[Media], ends: Iterable[int]) -> int:
    """The longest hit of whole blocks that is required, given the possible `ends` and 0."""
    whole = [end for end in ends if end % settings.block == 0]
    allowed = [end for end in whole if not splits_media(settings, media, end)]
    limit = max(allowed) - settings.traits.recomputed_blocks * settings.block
    return max((end for end in allowed if end <= limit), default=0)


def exceeds_token_limit(settings: Settings, tokens: Sequence[int]) -> bool:
    """Whether the prompt has an id from the trait `token_limit` up."""
    return max(tokens, default=0) >= settings.traits.token_limit
