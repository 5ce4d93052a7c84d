"""`kvconform init` writes a project that passes as it is, and overwrites nothing."""

import subprocess
import sys

import pytest


def files_of(project):
    paths = (path for path in project.folder.rglob("*") if path.is_file())
    return {str(path.relative_to(project.folder)): path.read_bytes() for path in paths}


def test_new_project_passes_through_its_own_nox_session(project):
    project.shell("kvconform init my_cache").expect(0, "wrote my_cache/kvconform_adapter.py")
    assert not any(b"naivekv" in text or b"mypkg" in text for text in files_of(project).values())
    ran = project.shell(f"{sys.executable} -m nox -s conformance -- --require=core --shard=1/4")
    ran.expect(0, "PASS my_cache")


def test_workflow_passes_actionlint(project, program):
    project.shell("kvconform init my_cache").expect(0)
    workflow = project.folder / ".github" / "workflows" / "conformance.yml"
    linted = subprocess.run([program("actionlint"), workflow], capture_output=True, text=True)
    assert (linted.returncode, linted.stdout) == (0, "")


def test_existing_files_are_kept(project):
    project.write("src/my_cache/__init__.py", "MINE = 1")
    project.write("noxfile.py", "# mine")
    before = files_of(project)
    project.shell("kvconform init my_cache").expect(0, "Add this session", "def conformance")
    after = files_of(project)
    assert before.items() <= after.items()
    assert "src/my_cache/kvconform_adapter.py" in after
    project.write("src/my_cache/kvconform_adapter.py", "# edited")
    edited = files_of(project)
    assert "wrote" not in project.shell("kvconform init my_cache").expect(0).output
    assert files_of(project) == edited


@pytest.mark.parametrize("name", ["my-cache", "../up", "class", "json", "kvconform"])
def test_name_that_cannot_be_a_package_is_refused(project, name):
    project.shell(f"kvconform init {name}").expect(2, name)
    assert files_of(project) == {}


@pytest.mark.parametrize(
    ("method", "phrase"),
    [
        ("def slots(self, request, start, stop): ...", "slots(request, group, start, stop)"),
        ("async def reserve(self, wanted): ...", "coroutine"),
    ],
)
def test_wrong_method_is_named_before_any_operation(project, method, phrase):
    project.adapter(method)
    ran = project.command("run", "--impl=mine", "--profile=core").expect(2, phrase)
    assert set(ran.outcomes) == {"error"}
