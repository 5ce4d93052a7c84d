"""The manual's snippets run, and its links lead somewhere."""

import re
from collections import Counter
from pathlib import Path

import pytest

import kvconform
from kvconform.protocol import TRTLLM_QUIRKS

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *ROOT.glob("examples/*/README.md"),
    *ROOT.glob("backends/**/README.md"),
    *sorted((ROOT / "docs").glob("*.md")),
]


def snippets(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


def prose(page):
    """The page's text without its blocks of code."""
    return re.sub(r"(?ms)^ *(`{3,}).*?^ *\1$", "", page.read_text())


def anchors(page):
    """The anchors that GitHub gives the page's headings. A repeated one gets -1, -2 and so on."""
    counts = Counter()
    for heading in re.findall(r"^#{1,6} +(.+?) *$", prose(page), re.MULTILINE):
        text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        counts[re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")] += 1
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if anchor and target.is_dir():
        target /= "README.md"
    if not target.exists():
        return False
    return not anchor or target.suffix != ".md" or anchor in anchors(target)


def test_changelog_begins_with_this_version():
    versions = re.findall(r"^## (.+)$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert versions[0] == kvconform.__version__
    assert len(set(versions)) == len(versions)


def test_reference_tour_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(snippets("docs/reference.md", "python")), names)
    assert names["manager"].usage()[0].free == 256


def test_adapter_guide_goes_from_a_pass_to_its_bug_and_back(project):
    project.write("tiny.py", snippets("docs/adapters.md", "python")[0])
    start, tiny, planted, mended = map(project.shell, snippets("docs/adapters.md", "sh"))
    start.expect(0, "PASS mypkg")
    tiny.expect(0, "PASS tiny")
    planted.expect(1, *snippets("docs/adapters.md", "text")[0].splitlines())
    mended.expect(0, "1 passed")


def test_scenario_example_passes(project):
    project.write("story.json", snippets("docs/scenarios.md", "json")[0])
    project.command("replay", "story.json", "--impl-option=memory=listed").expect(0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_anchors_are_those_of_github(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# What `--impl` names\n## a_b.json\n## [C](c.md)\n## C\n```sh\n# no\n```\n")
    assert anchors(page) == {"what---impl-names", "a_bjson", "c", "c-1"}
    assert leads_somewhere(page, "#c-1")
    assert not leads_somewhere(page, "page.md#no")


def test_every_quirk_is_described():
    page = (ROOT / "docs/capabilities.md").read_text()
    assert [quirk for quirk in TRTLLM_QUIRKS if f"- `{quirk}`: " not in page] == []


def test_commands_of_the_gate_pass_as_written(project):
    """They make whole runs, so the adapter declares nothing. test_init runs it as it comes."""
    commands = snippets("docs/ci-gate.md", "sh")
    project.shell("kvconform init mypkg").expect(0)
    project.write(
        "mypkg/kvconform_adapter.py",
        """
        from dataclasses import replace
        from kvconform.faults import VARIANTS
        from kvconform.protocol import Capability

        kvconform_implementation = replace(VARIANTS["without-reuse"], lacks=frozenset(Capability))
        """,
    )
    ran = project.shell("set -e\n" + "\n".join(commands)).expect(0)
    assert "partial run" not in ran.output.splitlines()[-1]
    assert (project.folder / "all" / "index.html").exists()
