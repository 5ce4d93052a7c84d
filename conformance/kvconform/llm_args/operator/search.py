"""Finding every place in a file that holds KV-cache settings."""

import re
from dataclasses import dataclass

from kvconform.llm_args.operator.findings import (
    FileError,
    Finding,
    NoVerdictError,
    Outcome,
    excerpt,
)
from kvconform.llm_args.operator.models import BLOCK, BLOCKS, ServerArgs
from kvconform.llm_args.operator.names import CONFIG_SUFFIXES, block_meant_by
from kvconform.llm_args.operator.nodes import Mapping, Node, Scalar, Sequence, descend, resolve
from kvconform.llm_args.operator.parsing import Budget, parse
from kvconform.llm_args.operator.sources import Source, StringSource
from kvref.config.problem import KeyPath, Severity, dotted

_MENTION = re.compile(rf"\b({'|'.join(BLOCKS)})\b")
_UNCOMMENTED = re.compile(r"^[^#\n]+", re.MULTILINE)
# As in YAML, in JSON, or in a command line's `kv_cache_config.dtype=fp8`.
_KEY = re.compile(r"(?<![\w-])([\w-]{10,32})([\\\"']* *:|\.[\w.]{1,100}=)")
_DISAGGREGATED = ("context_servers", "generation_servers")


@dataclass(frozen=True)
class Site:
    """A mapping and its place in the file. One with a block holds a server's arguments."""

    source: Source
    path: KeyPath
    mapping: Mapping
    is_root: bool  # of a document, which may lie in a string

    @property
    def has_block(self) -> bool:
        return BLOCK in self.mapping.entries

    @property
    def is_server_file(self) -> bool:
        """Whether a server takes these arguments as they stand, with no launcher in between."""
        return self.is_root and self.mapping.entries.keys().isdisjoint(_DISAGGREGATED)

    def line(self, path: KeyPath) -> int:
        return self.source.file_line(descend(self.mapping, path)[0].start)

    def finding(
        self, severity: Severity, path: KeyPath, message: str, outcome: Outcome = "valid"
    ) -> Finding:
        return Finding(severity, self.line(path), dotted(self.path + path), message, outcome)


def first_setting(text: str) -> int | None:
    """The offset of the first key that names a block, even misspelt, in text of any kind."""
    for line in _UNCOMMENTED.finditer(text):
        for key in _KEY.finditer(text, line.start(), line.end()):
            if block_meant_by(key[1]):
                return key.start()
    return None


def judged_keys(mapping: Mapping) -> list[str]:
    """A key such as max_batch_size is judged only beside a block, as other tools use it too."""
    if mapping.entries.keys().isdisjoint(BLOCKS):
        return []
    return [name for name in mapping.entries if name in ServerArgs.model_fields]


class Survey:
    """A file's documents, its sites in file order, and the faults of its YAML."""

    def __init__(self, text: str) -> None:
        self.sites: list[Site] = []  # the mappings that hold a block
        self.mappings: list[Site] = []  # all that are outside the blocks
        self.strings: dict[Scalar, list[Node]] = {}  # the documents in strings that hold a site
        self._faults: dict[tuple[int, str], Finding] = {}
        self._budget = Budget()
        self._roots: set[Node] = set()
        source = Source(text)
        self.documents = self._search_text(source, ())
        for root in self.documents:
            if isinstance(root, Scalar) and _MENTION.search(root.text):
                message = "YAML reads this as one string, not as settings. Write `key: value`."
                self._note(Finding("error", source.file_line(root.start), "", message))

    @property
    def faults(self) -> list[Finding]:
        return list(self._faults.values())

    def _note(self, fault: Finding) -> None:
        # Aliases lead to one fault by several paths. Keep the first, or the first error.
        known = self._faults.setdefault((fault.line, fault.message), fault)
        if known.severity == "warning" and fault.severity == "error":
            self._faults[fault.line, fault.message] = fault

    def _search_text(self, source: Source, path: KeyPath) -> list[Node]:
        roots = parse(source, self._budget, len(path))
        self._roots.update(roots)
        for index, root in enumerate(roots):
            # Text such as a command line parses as itself, and would be searched without end.
            if not isinstance(root, Scalar):
                root_path = (*path, index) if len(roots) > 1 else path
                self._search(source, root, root_path, in_block=False)
        return roots

    def _search(self, source: Source, node: Node, path: KeyPath, *, in_block: bool) -> None:
        node = resolve(node)
        if isinstance(node, Mapping):
            self._search_mapping(source, node, path, in_block=in_block)
        elif isinstance(node, Sequence):
            for index, item in enumerate(node.items):
                self._search(source, item, (*path, index), in_block=in_block)
        elif isinstance(node, Scalar) and not in_block and first_setting(node.text) is not None:
            self._search_string(source, node, path)

    def _search_mapping(
        self, source: Source, node: Mapping, path: KeyPath, *, in_block: bool
    ) -> None:
        judged = judged_keys(node)
        for first, second in node.duplicates():
            hidden = resolve(first.value)
            hides_block = _MENTION.search(source.text, hidden.start, hidden.end)
            self._note(
                Finding(
                    "error" if in_block or first.name in judged or hides_block else "warning",
                    source.file_line(second.key.start),
                    dotted((*path, second.name)),
                    f"Duplicate key {excerpt(first.name)!r}: it silently replaces the one on "
                    f"line {source.file_line(first.key.start)}. Keep one of them.",
                )
            )
        site = Site(source, path, node, node in self._roots)
        if not in_block:
            self.mappings.append(site)
        blocks = [name for name in BLOCKS if name in node.entries]
        for name, entry in node.entries.items():
            if not in_block and blocks and name == blocks[0]:
                self.sites.append(site)
            self._search(source, entry.value, (*path, name), in_block=in_block or name in BLOCKS)

    def _search_string(self, source: Source, scalar: Scalar, path: KeyPath) -> None:
        sites_before = len(self.sites)
        try:
            roots = self._search_text(StringSource(source, scalar), path)
        except NoVerdictError:
            raise
        except FileError as error:
            # Any other string that does not parse is more likely a script than broken YAML.
            if path and str(path[-1]).endswith(CONFIG_SUFFIXES):
                self._note(Finding("error", error.finding.line, dotted(path), str(error)))
                return
            roots = []
        if len(self.sites) > sites_before:
            self.strings[scalar] = roots
        elif _MENTION.search(scalar.text) or all(isinstance(root, Scalar) for root in roots):
            message = "This text has KV-cache settings but is not YAML, so they were not checked."
            line = source.file_line(scalar.start)
            self._note(Finding("warning", line, dotted(path), message, "no verdict"))
