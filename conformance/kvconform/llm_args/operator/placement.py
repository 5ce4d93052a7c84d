"""Blocks and settings that the server would not find: misspelt, or at the wrong level."""

from collections.abc import Iterator

from kvconform.llm_args.operator.findings import Finding
from kvconform.llm_args.operator.models import BLOCK, BLOCKS
from kvconform.llm_args.operator.names import (
    CACHE_SETTINGS,
    CONFIG_SUFFIXES,
    DOTTED_KEY_MESSAGE,
    OTHER_SECTIONS,
    SERVER_ARGUMENTS,
    block_meant_by,
)
from kvconform.llm_args.operator.nodes import Mapping, Node, resolve
from kvconform.llm_args.operator.search import Site, Survey
from kvref.config.problem import Severity

# trtllm-serve turns the first two into options when it launches disaggregated servers, and a
# wrapper may have a max_tokens for its requests.
_LAUNCHER_KEYS = ("free_gpu_memory_fraction", "kv_cache_dtype", "max_tokens")
_ALSO_IN_OTHER_SECTIONS = (
    "host_cache_size",
    "max_tokens",
    "mixed_precision_first_n",
    "mixed_precision_last_n",
    "tokens_per_block",
)


def misplacements(survey: Survey) -> list[Finding]:
    anchored = set(_mappings_of_blocks(survey))
    block_ends = {
        (site.source, site.mapping.entries[BLOCK].value.end)
        for site in survey.sites
        if site.has_block
    }
    # Aliases lead to one mapping by several paths.
    by_place: dict[tuple[int, str], Finding] = {}
    for place in survey.mappings:
        found = [*_misspelt_blocks(place, anchored), *_in_another_section(place)]
        follows_block = False
        for name, entry in place.mapping.entries.items():
            has_slipped = name in CACHE_SETTINGS and (place.has_block or follows_block)
            if has_slipped:
                found.append(_outside_block(place, name))
            follows_block = has_slipped or (place.source, entry.value.end) in block_ends
        for finding in found:
            by_place.setdefault((finding.line, finding.message), finding)
    return list(by_place.values())


def severity_beside_block(site: Site, name: str) -> Severity:
    """The server refuses a cache setting among its arguments, but a launcher may take it first."""
    return "warning" if name in _LAUNCHER_KEYS and not site.is_server_file else "error"


def _outside_block(place: Site, name: str) -> Finding:
    severity = severity_beside_block(place, name) if place.has_block else "warning"
    message = f"Outside its block, this does not set {CACHE_SETTINGS[name]}. Indent it."
    return place.finding(severity, (name,), message)


def _in_another_section(place: Site) -> Iterator[Finding]:
    sections = [step for step in place.path if step in OTHER_SECTIONS]
    if not sections:
        return
    section = sections[0]
    for name in place.mapping.entries:
        if name in BLOCKS:
            message = f"The server does not read this inside {section}. Move it out, beside that."
            yield place.finding("error", (name,), message)
        elif name in CACHE_SETTINGS and name not in _ALSO_IN_OTHER_SECTIONS:
            message = f"Inside {section}, this does not set {CACHE_SETTINGS[name]}. Move it there."
            yield place.finding("error", (name,), message)


def _misspelt_blocks(place: Site, anchored: set[Mapping]) -> Iterator[Finding]:
    for name, entry in place.mapping.entries.items():
        value = resolve(entry.value)
        if name in SERVER_ARGUMENTS or value in anchored:
            continue
        if name.partition(".")[0] in BLOCKS and not name.endswith(CONFIG_SUFFIXES):
            yield place.finding("error", (name,), DOTTED_KEY_MESSAGE)
        elif isinstance(value, Mapping):
            meant = _block_meant(place, name, value)
            if meant:
                message = f"The server does not read {name!a}. Did you mean {meant}?"
                yield place.finding("error", (name,), message)


def _block_meant(place: Site, name: str, value: Mapping) -> str | None:
    if _holds_block(value):
        return None
    by_name = block_meant_by(name)
    if by_name:
        return by_name
    is_among_arguments = place.is_root or not SERVER_ARGUMENTS.isdisjoint(place.mapping.entries)
    settings = (value.entries.keys() & CACHE_SETTINGS.keys()).difference(_ALSO_IN_OTHER_SECTIONS)
    names_cache = "kv" in name.lower() or "cache" in name.lower()
    is_setting = name in CACHE_SETTINGS
    return BLOCK if is_among_arguments and settings and names_cache and not is_setting else None


def _holds_block(node: Node) -> bool:
    node = resolve(node)
    if not isinstance(node, Mapping):
        return False
    return any(name in BLOCKS or _holds_block(entry.value) for name, entry in node.entries.items())


def _mappings_of_blocks(survey: Survey) -> Iterator[Mapping]:
    """Yield each block and the mappings that it merges in, whose own keys may have any name."""
    for site in survey.sites:
        for name in site.mapping.entries.keys() & BLOCKS:
            block = resolve(site.mapping.entries[name].value)
            if isinstance(block, Mapping):
                yield from block.lineage()
