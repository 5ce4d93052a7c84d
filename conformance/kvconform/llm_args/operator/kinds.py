"""Telling what a text is, when it is not plain YAML: a shell script, or a template."""

import re
from pathlib import PurePath

_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")
# No line of a YAML mapping starts with a command, so a script inside a string does not match.
_SHELL = re.compile(r"\A#! ?/.*\b(ba|da|k|z)?sh\b|^(cat|tee)[ <>][^:\n]*<<", re.M)
_TEMPLATES = {
    "a Jinja template": r"\{%[-+]? *(if|for|set|include|extends|block|macro|raw|import|from)\b",
    "a Helm or Go template": (
        r"\{\{-? *(if|range|with|include|define|template|toYaml) "
        r"|\{\{[^{}\n]{0,200}\.(Values|Release|Chart)\b"
    ),
}
_COMMENT = re.compile(r"^[ \t]*#.*", re.M)


def is_shell_script(name: str, text: str) -> bool:
    return PurePath(name).suffix.lower() in _SHELL_SUFFIXES or bool(_SHELL.search(text))


def template_in(text: str) -> tuple[str, int] | None:
    """What kind of template it is, and the offset of the tag that shows it."""
    code = _COMMENT.sub(lambda comment: " " * len(comment[0]), text)
    for kind, pattern in _TEMPLATES.items():
        if found := re.search(pattern, code):
            return kind, found.start()
    return None
