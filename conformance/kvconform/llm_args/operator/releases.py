"""The releases of TensorRT-LLM, and which KV-cache keys each takes."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import yaml
from packaging.version import InvalidVersion, Version

_DATA = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Span:
    """The releases that take a key.

    The key was seen in `first` and `last`, and seen to be absent from `before` and `after`.
    """

    before: Version | None = None
    first: Version | None = None
    last: Version | None = None
    after: Version | None = None

    def covers(self, release: Version) -> bool | None:
        """Whether `release` takes the key, or None if that is not known."""
        if (self.before and release <= self.before) or self.ended_by(release):
            return False
        if self.first and self.first <= release <= (self.last or release):
            return True
        return None

    def ended_by(self, release: Version) -> bool:
        return self.after is not None and release >= self.after


def _candidates_to(last: Version) -> list[Version]:
    assert last.pre
    return [Version(f"{last.base_version}rc{number}") for number in range(last.pre[1] + 1)]


def _read_spans() -> dict[str, Span]:
    spans = {}
    for entry in _DATA["spans"]:
        bounds = entry.keys() & {"before", "first", "last", "after"}
        span = Span(**{bound: Version(entry[bound]) for bound in bounds})
        prefix = entry.get("prefix", "kv_cache_config.")
        for key in entry["keys"]:
            spans[prefix + key] = span
    return spans


_FINALS = [Version(name) for name in _DATA["finals"]]
RELEASES = sorted(
    _FINALS + [each for last in _DATA["last_candidates"] for each in _candidates_to(Version(last))]
)
READ = sorted(Version(name) for name in _DATA["sources"])
"""The releases whose documentation was read."""
NEWEST_FINAL = max(_FINALS)
SPANS = _read_spans()
"""The span of each key by its dotted path from the top level, and of a value by `path=value`."""
COMPLETE = {section: set(map(Version, names)) for section, names in _DATA["complete"].items()}
"""For each section, the releases whose keys were all read."""
DEPRECATED_SINCE = {key: Version(name) for key, name in _DATA["deprecated"].items()}


def parse_release(text: str) -> Version:
    """Raises a `ValueError` that says which releases there are."""
    known = (
        f"The known ones are {', '.join(map(str, _FINALS))}, and the candidates up to "
        f"{', '.join(_DATA['last_candidates'])}."
    )
    try:
        release = Version(text)
    except InvalidVersion:
        raise ValueError(f"{text!r} is not a version of TensorRT-LLM. {known}") from None
    base = Version(re.sub(r"\.post\d+$", "", str(release)))
    if base not in RELEASES:
        raise ValueError(f"{text} is not a known release of TensorRT-LLM. {known}")
    return RELEASES[RELEASES.index(base)] if base == release else release


def all_cover(spans: Collection[Span], release: Version) -> bool | None:
    answers = {span.covers(release) for span in spans}
    if False in answers:
        return False
    return None if None in answers else True


def takers(spans: Collection[Span]) -> list[Version]:
    """The releases that are known to take the keys of all `spans`."""
    return [release for release in RELEASES if all_cover(spans, release)]


def who_takes(subject: str, spans: Collection[Span]) -> str:
    """A sentence that names the releases that take all of `spans`, and those that may."""
    known = None
    unknown = []
    for answer, run in groupby(RELEASES, lambda release: all_cover(spans, release)):
        oldest, *others = run
        words = f"{oldest} to {others[-1]}" if others else str(oldest)
        if answer:
            known = f"{oldest} and later" if RELEASES[-1] in others else words
        elif answer is None:
            unknown.append(words)
    doubt = f" (not known for {' and '.join(unknown)})" if unknown else ""
    if known is None:
        return f"No release is known to take {subject}{doubt}."
    return f"Releases that take {subject}: {known}{doubt}."
