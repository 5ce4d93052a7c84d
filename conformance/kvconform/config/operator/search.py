"""Finding every place in a file that holds keys of our surface."""

import re
from dataclasses import dataclass

from kvconform.config.operator.findings import FileError, Finding, NoVerdictError, excerpt
from kvconform.config.operator.nodes import Mapping, Node, Scalar, Sequence, descend, resolve
from kvconform.config.operator.parsing import Budget, parse
from kvconform.config.operator.placement import home_of
from kvconform.config.operator.sources import Source, StringSource
from kvref.config import LlmArgs
from kvref.config.problem import KeyPath, Severity, dotted

BLOCK = "kv_cache_config"
_CONNECTOR = "kv_connector_config"
_MENTION = re.compile(rf"\b({BLOCK}|{_CONNECTOR})\b")
_MENTION_AS_KEY = re.compile(rf"^[^#\n]*?{_MENTION.pattern}[\\\"']* *:", re.MULTILINE)
_LOOKALIKE = re.compile(r"\W{0,64}kv[-_ ]?cache[-_ ]?conf(i?g)?s?\W{0,8}", re.IGNORECASE)
_YAML_NAMES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Site:
    """A mapping of one server's arguments."""

    source: Source
    path: KeyPath
    mapping: Mapping

    @property
    def has_block(self) -> bool:
        return BLOCK in self.mapping.entries

    def line(self, path: KeyPath) -> int:
        return self.source.file_line(descend(self.mapping, path)[0].start)

    def finding(self, severity: Severity, path: KeyPath, message: str) -> Finding:
        return Finding(severity, self.line(path), dotted(self.path + path), message)


def first_setting(text: str) -> int | None:
    """The offset of the first line that starts a block of ours, in text of any kind."""
    found = _MENTION.search(text) and _MENTION_AS_KEY.search(text)
    return found.start() if found else None


def judged_keys(mapping: Mapping) -> list[str]:
    """Names such as max_batch_size are ours only beside a block: other tools use them too."""
    ours = LlmArgs.model_fields if BLOCK in mapping.entries else (_CONNECTOR,)
    return [name for name in mapping.entries if name in ours]


class Survey:
    """A file's documents, its sites in file order, and the faults of its YAML."""

    def __init__(self, text: str) -> None:
        self.sites: list[Site] = []
        self.strings: dict[Scalar, list[Node]] = {}  # the documents in strings that hold a site
        self._faults: dict[tuple[int, str], Finding] = {}
        self._budget = Budget()
        self.documents = self._search_text(Source(text), ())

    @property
    def faults(self) -> list[Finding]:
        return list(self._faults.values())

    def _note(self, fault: Finding) -> None:
        # Aliases lead to one fault by several paths. Keep the first, or the first that is ours.
        known = self._faults.setdefault((fault.line, fault.message), fault)
        if known.severity == "warning" and fault.severity == "error":
            self._faults[fault.line, fault.message] = fault

    def _search_text(self, source: Source, path: KeyPath) -> list[Node]:
        roots = parse(source, self._budget, len(path))
        for index, root in enumerate(roots):
            # Text such as a command line parses as itself, and would be searched without end.
            if not isinstance(root, Scalar):
                self._search(source, root, (*path, index) if len(roots) > 1 else path, ours=False)
        return roots

    def _search(self, source: Source, node: Node, path: KeyPath, *, ours: bool) -> None:
        node = resolve(node)
        if isinstance(node, Mapping):
            self._search_mapping(source, node, path, ours=ours)
        elif isinstance(node, Sequence):
            for index, item in enumerate(node.items):
                self._search(source, item, (*path, index), ours=ours)
        elif isinstance(node, Scalar) and not ours and _MENTION_AS_KEY.search(node.text):
            self._search_string(source, node, path)

    def _search_mapping(self, source: Source, node: Mapping, path: KeyPath, *, ours: bool) -> None:
        judged = judged_keys(node)
        for first, second in node.duplicates():
            hidden = resolve(first.value)
            hides_block = _MENTION.search(source.text, hidden.start, hidden.end)
            self._note(
                Finding(
                    "error" if ours or first.name in judged or hides_block else "warning",
                    source.file_line(second.key.start),
                    dotted((*path, second.name)),
                    f"Duplicate key {excerpt(first.name)!r}: it silently replaces the one on "
                    f"line {source.file_line(first.key.start)}. Keep one of them.",
                )
            )
        follows_block = False
        for name, entry in node.entries.items():
            home = home_of(name) if not ours and (BLOCK in judged or follows_block) else None
            if home:
                message = f"Outside its block, this does not set {BLOCK}.{home}. Indent it."
                line = source.file_line(entry.key.start)
                self._note(Finding("warning", line, dotted((*path, name)), message))
            elif not ours and name == (BLOCK if BLOCK in judged else _CONNECTOR):
                self.sites.append(Site(source, path, node))
            elif not ours and name != BLOCK and _LOOKALIKE.fullmatch(name):
                message = f"The server does not read {name!a}. Did you mean {BLOCK}?"
                line = source.file_line(entry.key.start)
                self._note(Finding("warning", line, dotted((*path, name)), message))
            self._search(source, entry.value, (*path, name), ours=ours or name in judged)
            follows_block = bool(home) or self._ends_with_block(source, entry.value)

    def _ends_with_block(self, source: Source, node: Node) -> bool:
        """Whether a key after `node` may have lost more than one level of indentation."""
        if not self.sites or self.sites[-1].source is not source:
            return False
        block = self.sites[-1].mapping.entries.get(BLOCK)
        return block is not None and block.value.end == node.end

    def _search_string(self, source: Source, scalar: Scalar, path: KeyPath) -> None:
        sites, faults = len(self.sites), len(self._faults)
        try:
            roots = self._search_text(StringSource(source, scalar), path)
        except NoVerdictError:
            raise
        except FileError as error:
            # Any other string that does not parse is more likely a script than broken YAML.
            if path and str(path[-1]).endswith(_YAML_NAMES):
                self._note(Finding("error", error.finding.line, dotted(path), str(error)))
        else:
            if len(self.sites) > sites:
                self.strings[scalar] = roots
        if (sites, faults) == (len(self.sites), len(self._faults)):
            message = "This text has KV-cache settings but is not YAML, so they were not checked."
            self._note(Finding("warning", source.file_line(scalar.start), dotted(path), message))
