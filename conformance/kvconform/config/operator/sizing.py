"""A quick count of a text's values, so that the slow parser never starts on too many."""

import contextlib

import yaml

from kvconform.config.operator.findings import MAX_DEPTH


def first_value_over(text: str, allowed: int) -> int | None:
    """Its offset, with aliases expanded. None proves nothing: the parser still counts."""
    if not yaml.__with_libyaml__:
        return None
    count = 0
    sizes: dict[str | None, int] = {}
    enclosing: list[tuple[str | None, int]] = []
    with contextlib.suppress(yaml.YAMLError, UnicodeError):
        for event in yaml.parse(text, Loader=yaml.CSafeLoader):
            if isinstance(event, yaml.ScalarEvent):
                count += 1
                sizes[event.anchor] = 1
            elif isinstance(event, yaml.AliasEvent):
                count += sizes.get(event.anchor, 0)
            elif isinstance(event, yaml.CollectionStartEvent):
                enclosing.append((event.anchor, count))
                count += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start = enclosing.pop()
                sizes[anchor] = count - start
            if count > allowed:
                return int(event.start_mark.index)
            if len(enclosing) > MAX_DEPTH:  # libyaml is quadratic in the depth
                break
    return None
