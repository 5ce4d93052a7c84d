"""What the server's loader refuses: it opens the file as UTF-8 and calls `yaml.safe_load`.

Our own parser takes more, so that it can find blocks in files that only other tools read.
"""

from collections.abc import Iterator
from typing import Any

import yaml

from kvconform.llm_args.operator.files import TextFile
from kvconform.llm_args.operator.findings import Finding, excerpt
from kvconform.llm_args.operator.scalars import placeholder_in
from kvconform.llm_args.operator.search import Site
from kvconform.llm_args.operator.sources import Source, StringSource


class _PlacingLoader(yaml.SafeLoader):
    """Gives a position to the plain exceptions with which PyYAML refuses some scalars."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, OverflowError, ValueError):
            kind = node.tag.rpartition(":")[2]
            problem = f"cannot read {excerpt(str(node.value))!r} as the type {kind}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def loader_refusals(file: TextFile, sites: list[Site]) -> Iterator[Finding]:
    """Yield PyYAML's errors for each text that has a block of its own.

    A file that has blocks only inside strings, such as a ConfigMap, is not loaded itself.
    """
    for source in dict.fromkeys(site.source for site in sites):
        if not isinstance(source, StringSource) and not file.encoding.startswith("utf-8"):
            message = f"The server cannot read {file.encoding.upper()}. Save the file as UTF-8."
            yield Finding("error", 1, "", message)
        # Documents that only wrap a server's arguments are split by another tool.
        is_one_document = any(site.source is source and site.is_root for site in sites)
        try:
            if is_one_document:
                yaml.load(source.text, _PlacingLoader)
            else:
                list(yaml.load_all(source.text, _PlacingLoader))
        except yaml.MarkedYAMLError as error:
            yield _refusal(source, error)


def _refusal(source: Source, error: yaml.MarkedYAMLError) -> Finding:
    offset = error.problem_mark.index if error.problem_mark else 0
    line = source.text[source.line_start(offset) : source.line_end(offset)]
    placeholder = placeholder_in(line)
    if source.text.startswith("\t", offset):
        cause = "it does not allow a tab here, even in JSON. Replace tabs with spaces"
    elif placeholder:
        cause = f"{placeholder} is unexpanded. Check the rendered file"
    else:
        cause = ", ".join(part for part in (error.context, error.problem) if part)
    message = f"PyYAML, the server's loader, refuses this text: {cause}."
    return Finding("error", source.file_line(offset), "", message)
