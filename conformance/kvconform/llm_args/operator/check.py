"""Checks one file: the problems in its settings and in its YAML, each with its line."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from kvconform.llm_args.operator.compatibility import (
    clashes,
    deprecations,
    misfits,
    narrow_uses,
    uses,
)
from kvconform.llm_args.operator.files import read_file
from kvconform.llm_args.operator.findings import (
    EXIT_STATUS,
    FileError,
    Finding,
    Outcome,
    TemplateError,
    excerpt,
)
from kvconform.llm_args.operator.kinds import is_shell_script
from kvconform.llm_args.operator.loader import loader_refusals
from kvconform.llm_args.operator.models import BLOCK, CONNECTOR, ServerArgs
from kvconform.llm_args.operator.nodes import Mapping, Node, Scalar, Sequence, descend, resolve
from kvconform.llm_args.operator.placement import misplacements, severity_beside_block
from kvconform.llm_args.operator.releases import Span, takers
from kvconform.llm_args.operator.scalars import placeholder_in, read_scalar, surprise_in
from kvconform.llm_args.operator.search import Site, Survey, first_setting, judged_keys
from kvconform.llm_args.operator.sources import Source
from kvconform.llm_args.operator.unknown import judge_unknown
from kvref.config.checking import examine
from kvref.config.problem import KeyPath, Problem, dotted
from kvref.config.renames import RENAMES
from kvref.config.section import Section

_EXPANDED_BY_SERVER = (BLOCK, "remote_cache_config", "directory")


@dataclass(frozen=True)
class Verdict:
    file: str
    outcome: Outcome
    blocks: list[str]
    problems: list[Finding]
    spans: frozenset[Span] = frozenset()  # of the keys of all its blocks

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.outcome]


def check_file(
    name: str,
    *,
    allow_unknown: bool = False,
    check_host: bool = True,
    release: Version | None = None,
) -> Verdict:
    try:
        file = read_file(Path(name))
        if is_shell_script(name, file.text):
            return Verdict(name, "no verdict", [], [_script_finding(file.text)])
        survey = Survey(file.text)
    except FileError as error:
        if isinstance(error, TemplateError) and first_setting(file.text) is None:
            return Verdict(name, "no settings", [], [replace(error.finding, severity="warning")])
        return Verdict(name, error.outcome, [], [error.finding])

    found = survey.faults + misplacements(survey)
    for site in survey.sites:
        found += _judge(site, allow_unknown, check_host, release) + _moved_into_block(site)
    # Where a setting is at fault, its own message says more than the loader's.
    faulty_lines = {finding.line for finding in found if finding.severity == "error"}
    for refusal in loader_refusals(file, survey.sites):
        if refusal.line not in faulty_lines:
            found.append(refusal)
    found.sort(key=lambda finding: finding.line)

    blocks = [dotted((*site.path, BLOCK if site.has_block else CONNECTOR)) for site in survey.sites]
    spans = frozenset(use.span for site in survey.sites for use in uses(site))
    has_taker = release is not None or bool(takers(spans))
    return Verdict(name, _outcome(found, bool(blocks), has_taker), blocks, found, spans)


def _outcome(found: list[Finding], has_blocks: bool, has_taker: bool) -> Outcome:
    if any(finding.severity == "error" for finding in found):
        return "invalid"
    limits = {finding.outcome for finding in found}
    if "no verdict" in limits:
        return "no verdict"
    if not has_blocks:
        return "no settings"
    if "unconfirmed" in limits or not has_taker:
        return "unconfirmed"
    return "valid"


def _script_finding(text: str) -> Finding:
    message = "This is a shell script, so it was not checked. Check the YAML that it writes."
    line = Source(text).file_line(first_setting(text) or 0)
    return Finding("warning", line, "", message, "no verdict")


def _judge(
    site: Site, allow_unknown: bool, check_host: bool, release: Version | None
) -> list[Finding]:
    reading = _Reading(site)
    entries = site.mapping.entries
    document = {key: reading.value(entries[key].value, (key,)) for key in judged_keys(site.mapping)}
    found = []

    def note_unknown(section: type[Section], key: str) -> list[Problem]:
        found.append(judge_unknown(site, section, key, release, allow_unknown))
        return []

    settings, problems = examine(ServerArgs, document, note_unknown, check_host=check_host)
    for severity, path, message in problems:
        if severity == "error":
            cause = reading.unreadable.pop(path, None)
            message += f" {cause.message}" if cause else _boolean_hint(site, path)
        found.append(site.finding(severity, path, message))
    found += (site.finding(*problem) for problem in deprecations(settings, release))
    if release:
        found += (site.finding(*misfit, "unconfirmed") for misfit in misfits(site, release))
    else:
        found += (site.finding(*problem) for problem in (*narrow_uses(site), *clashes(site)))
    return [*found, *reading.unreadable.values(), *reading.surprises]


def _boolean_hint(site: Site, path: KeyPath) -> str:
    node = descend(site.mapping, path)[1]
    if isinstance(node, Scalar) and not node.style and not node.tag:
        word = node.text.lower()
        if word in ("yes", "no", "on", "off") and isinstance(value := read_scalar(node), bool):
            return f" YAML 1.1 reads an unquoted {node.text} as {str(value).lower()}."
    return ""


def _moved_into_block(site: Site) -> list[Finding]:
    return [
        site.finding(
            severity_beside_block(site, rename.old[0]),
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
        placeholder = placeholder_in(scalar.text)
        if placeholder and path != _EXPANDED_BY_SERVER:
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
