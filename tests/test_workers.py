"""Several workers, stopping early, and being stopped."""

import fcntl
import signal
import time

import pytest

FAILS_WITH_SMALL_BLOCKS = """
    def admit(self, request):
        if self.layout().tokens_per_block < 16:
            raise ValueError(request.tokens[:3])
        return super().admit(request)
"""
HOLDS_A_LOCK = """
    def admit(self, request):
        import fcntl
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        pathlib.Path("started").touch()
        time.sleep(1000)
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_unlocked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_two_workers_give_the_same_report_as_one(project, core_cases):
    project.adapter(FAILS_WITH_SMALL_BLOCKS, then="print(os.getpid(), file=open('loads', 'a'))")
    arguments = ["run", "--impl=mine", "--seed=7", *core_cases(60)]
    alone = project.command(*arguments).expect(1)
    together = project.command(*arguments, "-n", "2").expect(1)
    assert set(alone.outcomes) == {"passed", "failed"}
    assert together == alone
    assert len((project.folder / "loads").read_text().split()) == 1 + 2


def test_x_stops_at_the_first_failure(project, core_cases):
    project.adapter("def admit(self, request): raise ValueError")
    ran = project.command("run", "--impl=mine", "-x", *core_cases(20))
    assert ran.expect(1, "incomplete after 1 of 20 cases").outcomes == ["failed"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_verdict_and_no_worker(project, core_cases, number, tmp_path):
    # A shell starts its background jobs with SIGINT ignored, and the run would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    project.adapter(HOLDS_A_LOCK)
    project.environment["TMPDIR"] = str(tmp_path)
    process = project.start("run", "--impl=mine", "--timeout=200", *core_cases(2))
    eventually((project.folder / "started").exists)
    process.send_signal(number)
    ran = project.finish(process)

    if number != signal.SIGKILL:
        ran.expect(2, "interrupted")
    assert ran.report["verdict"] == "broken"
    eventually(lambda: is_unlocked(project.folder / "lock"))
