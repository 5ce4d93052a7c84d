"""The manual's pytest example, run by a user's own pytest."""

import re
import sys
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/pytest.md"


def test_the_example_passes_skips_and_fails_as_the_backend_deserves(project):
    project.write(
        "test_mine.py", "\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text()))
    )
    command = f"{sys.executable} -m pytest -q -p no:cacheprovider -k 'single_token or outlives_a'"
    project.adapter(path="mypkg.py")
    assert re.search(r"^\d+ passed", project.shell(command).expect(0).output, re.MULTILINE)
    project.adapter(path="mypkg.py", declares="capabilities=[], block_sizes=[4]")
    project.shell(command).expect(0, " skipped")
    project.adapter(
        "def slots(self, _, __, start, stop): return [0] * (stop - start)", path="mypkg.py"
    )
    project.shell(command).expect(1, "test_prefix[outlives_a_flood[block=4]]", "KV-2: No write")
