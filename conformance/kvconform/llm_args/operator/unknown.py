"""Keys that no known TensorRT-LLM has: slips, or the keys of a release that was not read."""

from difflib import get_close_matches

from packaging.version import Version

from kvconform.llm_args.operator.findings import Finding
from kvconform.llm_args.operator.models import ServerArgs
from kvconform.llm_args.operator.names import DOTTED_KEY_MESSAGE, SERVER_ARGUMENTS
from kvconform.llm_args.operator.releases import COMPLETE
from kvconform.llm_args.operator.search import Site
from kvref.config.problem import dotted
from kvref.config.section import Section

# Real keys come as close as mixed_precision_first_n and mixed_precision_last_n, at 0.89.
_SURELY_A_TYPO = 0.9


def judge_unknown(
    site: Site, section: type[Section], key: str, release: Version | None, allow_unknown: bool
) -> Finding:
    path = (*section.location, key)
    correction = _correction(section, key)
    is_unread = release is not None and release not in COMPLETE.get(dotted(section.location), ())
    if correction:
        message = f"unknown key. {correction}"
    elif is_unread:
        message = f"unknown key. Not every key of {release} is known, so it may take this one."
    else:
        message = "unknown key. No release whose keys are known takes it."
    if not correction:
        message += _guess(section, key)
    if allow_unknown or (is_unread and not correction):
        return site.finding("warning", path, message, outcome="unconfirmed")
    if not correction:
        message += " For a newer server, add --allow-unknown."
    return site.finding("error", path, message)


def _correction(section: type[Section], key: str) -> str | None:
    """What was meant, if the key is surely a slip."""
    if key in SERVER_ARGUMENTS:
        return f"It belongs at the top level, beside {section.location[0]}. Move it there."
    if "." in key:
        return DOTTED_KEY_MESSAGE
    near = get_close_matches(key[:100].lower(), section.model_fields, n=1, cutoff=_SURELY_A_TYPO)
    if near:
        return f"Did you mean {near[0]}?"
    for other in ServerArgs.sections():
        near = get_close_matches(key[:100].lower(), other.model_fields, n=1, cutoff=_SURELY_A_TYPO)
        if near:
            return f"Did you mean {dotted((*other.location, near[0]))}? Move it there."
    return None


def _guess(section: type[Section], key: str) -> str:
    near = get_close_matches(key[:100].lower(), section.model_fields, n=1)
    return f" Did you mean {near[0]}?" if near else ""
