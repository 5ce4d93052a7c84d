"""Judging one file: the models' problems, placed at their lines, and what YAML adds to them."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from kvconform.config.operator.compatibility import clashes, misfits, reconcile, uses
from kvconform.config.operator.files import read_file
from kvconform.config.operator.findings import FileError, Finding, TemplateError, excerpt
from kvconform.config.operator.kinds import is_shell_script
from kvconform.config.operator.nodes import Mapping, Node, Scalar, Sequence, descend, resolve
from kvconform.config.operator.placement import with_better_hint
from kvconform.config.operator.releases import Span
from kvconform.config.operator.scalars import placeholder_in, read_scalar, surprise_in
from kvconform.config.operator.search import BLOCK, Site, Survey, first_setting, judged_keys
from kvconform.config.operator.sources import Source
from kvref.config import problems
from kvref.config.problem import KeyPath, dotted
from kvref.config.renames import RENAMES


@dataclass(frozen=True)
class Verdict:
    file: str
    exit_status: int
    blocks: list[str]
    problems: list[Finding]
    spans: frozenset[Span] = frozenset()  # of the keys of all its blocks
    is_yaml: bool = True


def check_file(
    name: str,
    *,
    allow_unknown: bool = False,
    check_host: bool = True,
    release: Version | None = None,
) -> Verdict:
    try:
        text = read_file(Path(name)).text
        if is_shell_script(name, text):
            return Verdict(name, 0, [], _settings_in_script(text), is_yaml=False)
        survey = Survey(text)
    except FileError as error:
        if isinstance(error, TemplateError) and first_setting(text) is None:
            return Verdict(name, 0, [], [replace(error.finding, severity="warning")], is_yaml=False)
        return Verdict(name, error.exit_status, [], [error.finding])
    found = survey.faults
    for site in survey.sites:
        found += _judge(site, allow_unknown, check_host, release) + _moved_into_block(site)
    return Verdict(
        name,
        int(any(finding.severity == "error" for finding in found)),
        [dotted((*site.path, BLOCK)) for site in survey.sites if site.has_block],
        sorted(found, key=lambda finding: finding.line),
        frozenset(use.span for site in survey.sites for use in uses(site)),
    )


def _settings_in_script(text: str) -> list[Finding]:
    message = "This is a shell script, so it was not checked. Check the YAML that it writes."
    return [Finding("warning", Source(text).file_line(first_setting(text) or 0), "", message)]


def _judge(
    site: Site, allow_unknown: bool, check_host: bool, release: Version | None
) -> list[Finding]:
    reading = _Reading(site)
    entries = site.mapping.entries
    document = {key: reading.value(entries[key].value, (key,)) for key in judged_keys(site.mapping)}
    of_models = problems(document, allow_unknown=allow_unknown, check_host=check_host)
    found = []
    for problem in map(with_better_hint, reconcile(site, document, of_models, release)):
        path, message = problem.path, problem.message
        if problem.severity == "error":
            cause = reading.unreadable.pop(path, None)
            message += f" {cause.message}" if cause else _boolean_hint(site, path)
        found.append(site.finding(problem.severity, path, message))
    if release:
        found += (site.finding(*misfit) for misfit in misfits(site, release))
    else:
        found += clashes(site)
    return [*found, *reading.unreadable.values(), *reading.surprises]


def _boolean_hint(site: Site, path: KeyPath) -> str:
    node = descend(site.mapping, path)[1]
    if isinstance(node, Scalar) and not node.style and not node.tag:
        word = node.text.lower()
        if word in ("yes", "no", "on", "off") and isinstance(value := read_scalar(node), bool):
            return f" YAML 1.1 reads an unquoted {node.text} as {str(value).lower()}."
    return ""


def _moved_into_block(site: Site) -> list[Finding]:
    """Only warnings: a key beside the block may be meant for a wrapper, and not for the server."""
    return [
        site.finding(
            "warning",
            rename.old,
            f"The server no longer takes {dotted(rename.old)}. Write {dotted(rename.new)}, "
            "or run `kvconform config migrate`.",
        )
        for rename in RENAMES
        if rename.new and len(rename.old) == 1
        if site.has_block and rename.old[0] in site.mapping.entries
    ]


@dataclass
class _Reading:
    """Turns nodes into plain data, and notes the values that do not mean what they seem to."""

    site: Site
    unreadable: dict[KeyPath, Finding] = field(default_factory=dict)
    surprises: list[Finding] = field(default_factory=list)

    def value(self, node: Node, path: KeyPath) -> object:
        node = resolve(node)
        if isinstance(node, Scalar):
            return self._scalar(node, path)
        if isinstance(node, Sequence):
            return [self.value(item, (*path, index)) for index, item in enumerate(node.items)]
        assert isinstance(node, Mapping)
        if self.site.source.text.startswith("{{", node.start):
            template = self.site.source.text[node.start : node.end]
            self.unreadable[path] = self.site.finding("error", path, _unexpanded(template))
            return template
        return {key: self.value(entry.value, (*path, key)) for key, entry in node.entries.items()}

    def _scalar(self, scalar: Scalar, path: KeyPath) -> object:
        try:
            value = read_scalar(scalar)
        except ValueError as error:
            self.unreadable[path] = self.site.finding("error", path, str(error))
            return scalar.text
        if placeholder := placeholder_in(scalar.text):
            # It becomes an error if the field refuses it; a free string takes it as it stands.
            self.unreadable[path] = self.site.finding("warning", path, _unexpanded(placeholder))
        elif surprise := surprise_in(scalar):
            self.surprises.append(self.site.finding("warning", path, surprise))
        return value


def _unexpanded(placeholder: str) -> str:
    return (
        f"{excerpt(placeholder)} is an unexpanded variable, which the server takes as it stands. "
        "If the file is a template, check it after substitution."
    )
