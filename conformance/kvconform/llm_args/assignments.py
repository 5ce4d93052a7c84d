"""`--set PATH=VALUE`."""

from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from kvref.config import LlmArgs, parse
from kvref.config.renames import INTERVAL_ALIAS


def assign(llm_args: dict[str, Any], assignments: Iterable[str]) -> None:
    """Apply each `PATH=VALUE` to `llm_args`, in place.

    A path may leave out a leading `kv_cache_config`. A value is YAML. Raises a `ValueError` if an
    assignment is malformed, or if the settings end up invalid.
    """
    for assignment in assignments:
        path, equals, text = (part.strip() for part in assignment.partition("="))
        if not path or not equals:
            raise ValueError(f"--set takes PATH=VALUE, not {assignment!r}.")
        keys = tuple(path.split("."))
        if keys[0] not in LlmArgs.model_fields:
            keys = ("kv_cache_config", *keys)
        if keys == INTERVAL_ALIAS.old and INTERVAL_ALIAS.new:
            keys = INTERVAL_ALIAS.new  # The dump below leaves out this alias.
        *sections, name = keys
        section = llm_args
        for key in sections:
            section = section.setdefault(key, {})
            if not isinstance(section, dict):
                raise ValueError(f"--set {assignment}: {key} is no section.")
        try:
            section[name] = YAML(typ="safe").load(text)
        except (YAMLError, KeyError, ValueError, RecursionError):
            raise ValueError(f"--set {path}: {text!r} is no YAML value.") from None
    # Adapters get plain data, so a value such as "no" or 1e6 is converted for them.
    llm_args |= parse(llm_args)[0].model_dump(mode="json", exclude_unset=True)
