"""What `--impl=NAME` stands for, and what is said when it stands for nothing usable."""

import sys

import pytest

import kvconform
from kvconform import loading


def register(project, name, target, distribution="plugin"):
    folder = f"{distribution}-1.0.dist-info"
    project.write(f"{folder}/METADATA", f"Metadata-Version: 2.1\nName: {distribution}\n")
    project.write(f"{folder}/entry_points.txt", f"[kvconform.implementations]\n{name} = {target}\n")


@pytest.fixture
def load(project, monkeypatch):
    """`load_implementation` in the user's folder, leaving no trace in this process."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield kvconform.load_implementation
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "other")]:
        del sys.modules[name]


def test_each_candidate_wins_over_those_after_it(project, core_cases):
    def tested():
        ran = project.command("run", "--impl=vllm", *core_cases(1)).expect(0)
        return ran.report["implementation"]["name"]

    project.adapter(path="vllm/__init__.py")
    assert tested() == "vllm/__init__.py"
    project.adapter(path="vllm/kvconform_adapter.py")
    assert tested() == "vllm/kvconform_adapter.py"
    project.adapter(path="registered.py")
    register(project, "vllm", "registered:kvconform_implementation")
    assert tested() == "registered.py"


def test_a_backend_without_an_adapter_of_its_own_gets_the_built_in(load):
    from kvconform.adapters import kvref

    assert load("kvref") is kvref.kvconform_implementation


def test_a_reference_may_name_a_nested_attribute(project, load):
    project.adapter(then="class holder: inner = Implementation()")
    assert load("mine:holder.inner") is sys.modules["mine"].holder.inner


def test_an_entry_point_may_name_a_module_with_the_two_functions(project, load):
    project.write("other.py", "def declare(options): ...\ndef create(setup): ...\n")
    register(project, "mine", "other")
    assert load("mine") is sys.modules["other"]


def test_rival_entry_points_are_refused(project, load):
    register(project, "mine", "one:thing", "one")
    register(project, "mine", "two:thing", "two")
    with pytest.raises(kvconform.LoadError, match="--impl=one:thing or --impl=two:thing"):
        load("mine")


def test_a_built_in_without_its_backend_gives_the_install_command(project, load, monkeypatch):
    monkeypatch.setitem(loading.BUILT_IN, "other", "other")
    project.write("other/notes.txt", "A folder of this name is not the package.")
    with pytest.raises(kvconform.LoadError, match=r"not installed.*pip install other"):
        load("other")


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("mine", "", "has no kvconform_implementation, and no submodule kvconform_adapter"),
        ("mine:thing", "", "has no attribute 'thing'"),
        ("absent:thing", "", "Cannot find the module 'absent'"),
        ("absent.inner", "", "Cannot find 'absent.inner'"),
        ("mine.py", "", "Cannot find 'mine.py'"),
        ("./mine.py", "", "is not a module name"),
        ("", "", "is not a module name"),
        ("mine:Thing", "class Thing: ...", r"the class Thing, not an instance.*= Thing\(\)"),
        ("mine", "kvconform_implementation = 3", r"lacks declare\(options\) and create\(setup\)"),
        ("mine", "def (", "raised SyntaxError"),
        ("mine", "import sys; sys.exit(0)", "raised SystemExit"),
        ("mine", "import pytest; pytest.importorskip('absent')", "raised Skipped"),
    ],
)
def test_a_name_that_gives_no_implementation(project, load, name, source, message):
    project.write("mine.py", source)
    with pytest.raises(kvconform.LoadError, match=message):
        load(name)


def test_a_missing_package(project):
    project.command("run", "--impl=absent").expect(2, "Cannot find 'absent'")


def test_an_adapter_that_cannot_be_imported_does_not_fall_through(project):
    project.adapter(path="vllm/__init__.py")
    project.write("vllm/kvconform_adapter.py", "import some_dependency")
    ran = project.command("run", "--impl=vllm")
    ran.expect(2, "No module named 'some_dependency'", "kvconform_adapter.py:1")


OTHER_RELEASE = """
    from unittest.mock import MagicMock

    def __getattr__(name):
        if name.startswith("__") or name == {missing!r}:
            raise AttributeError(name)
        return MagicMock()

    def SchedulerConfig(page_size): ...
"""


@pytest.mark.parametrize(("missing", "piece"), [("Scheduler", "'Scheduler'"), ("", "'page_size'")])
def test_a_release_that_an_adapter_cannot_drive_is_not_blamed(project, missing, piece):
    project.write("tokenspeed_scheduler.py", OTHER_RELEASE.format(missing=missing))
    project.write("tokenspeed_scheduler-9.dist-info/METADATA", "Version: 9")
    ran = project.command("run", "--impl=tokenspeed").expect(2, "adapter cannot drive this", piece)
    assert ran.outcomes in ([], ["error"])


def test_exiting_with_0_at_import(project):
    project.adapter(then="print('goodbye'); os._exit(0)")
    ran = project.command("run", "--impl=mine", "-n", "2")
    ran.expect(2, "exited with status 0 while loading 'mine'", "goodbye")


def test_hanging_at_import(project):
    project.write("mine.py", "import time\ntime.sleep(1000)")
    ran = project.command("run", "--impl=mine", "--load-timeout=3")
    ran.expect(2, "timed out after 3 s", "mine.py:2")
