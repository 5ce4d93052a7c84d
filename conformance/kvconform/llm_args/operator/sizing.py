"""A quick pass with libyaml, so that the slow parser never starts on a text over the limits."""

from collections.abc import Iterator

import yaml

from kvconform.llm_args.operator.findings import MAX_DEPTH, MAX_VALUES, NoVerdictError
from kvconform.llm_args.operator.sources import Source


def too_many_values(line: int) -> NoVerdictError:
    message = f"With its aliases expanded, the file is over the limit of {MAX_VALUES:,} values."
    return NoVerdictError(message, line)


def too_deep(line: int) -> NoVerdictError:
    return NoVerdictError(f"The file is nested deeper than the limit of {MAX_DEPTH} levels.", line)


def refuse_oversized(source: Source, count: int) -> None:
    """Raise if the text is over a limit. `count` values of the file came before it.

    A text that passes may still be over one, so the parser counts too.
    """
    if not yaml.__with_libyaml__:
        return
    sizes: dict[str | None, int] = {}
    enclosing: list[tuple[str | None, int]] = []
    for event in _events(source):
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
        if count > MAX_VALUES or len(enclosing) > MAX_DEPTH + 1:
            line = source.file_line(event.start_mark.index if event.start_mark else 0)
            raise too_many_values(line) if count > MAX_VALUES else too_deep(line)


def _events(source: Source) -> Iterator[yaml.Event]:
    """Yield libyaml's events up to the first syntax error, which the parser explains better."""
    try:
        yield from yaml.parse(source.text, Loader=yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        # libyaml looks ahead, and may meet its own limit before it gives the first event.
        if error.problem_mark and error.problem == "exceeded maximum nesting depth":
            raise too_deep(source.file_line(error.problem_mark.index)) from None
    except (yaml.YAMLError, UnicodeError):
        return
