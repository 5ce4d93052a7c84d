"""The launcher's side of its workers. One that dies is replaced."""

import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from kvconform.gate.arguments import Arguments
from kvconform.gate.messages import Died, Ended, Failing, Finished, Loaded, LoadFailed, News
from kvconform.suite.processes import kill_worker

POLL_SECONDS = 0.05
EXIT_SECONDS = 10
OUTPUT_BYTES, STACKS_BYTES = 4000, 1_000_000


class Worker:
    def __init__(self, *, captures: bool) -> None:
        self.case: str | None = None
        self.is_loading = True
        self.channel, theirs = Pipe()
        self._cleanup = cleanup = ExitStack()
        cleanup.enter_context(self.channel)
        self._output = cleanup.enter_context(TemporaryFile(buffering=0))  # noqa: SIM115
        self._stacks = cleanup.enter_context(TemporaryFile(buffering=0))  # noqa: SIM115
        lifeline, held = os.pipe()
        cleanup.callback(os.close, held)
        descriptors = theirs.fileno(), lifeline, self._stacks.fileno()
        output = self._output if captures else None
        self._process = subprocess.Popen(
            [sys.executable, "-c", _program(), *map(str, descriptors)],
            env=os.environ | _variables(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            # Ctrl-C is for the launcher. In a worker it would look like the adapter's fault.
            start_new_session=True,
        )
        theirs.close()
        os.close(lifeline)

    def begin(self, arguments: Arguments) -> "Worker":
        self._send(arguments)
        return self

    def give(self, case: str | None) -> None:
        """`None` tells it that there are no more."""
        self._output.seek(0)  # The worker shares this offset.
        self._output.truncate()
        self.case, self.is_loading = case, False
        self._send(case)

    def news(self) -> News | None:
        """A helper that it has forked may keep the channel open after its death."""
        has_ended = self._process.poll() is not None
        try:
            if self.channel.poll():
                return self._with_output(self.channel.recv())
        except (EOFError, OSError):
            has_ended = True
        return self._death() if has_ended else None

    def bad_exit(self) -> Died | None:
        """Gives the backend's exit handlers a moment, and says if the process has died in them."""
        death = self._death()
        return replace(death, was_exiting=True) if death.status else None

    def end(self) -> None:
        kill_worker(self._process.pid)
        self._process.wait()
        self._cleanup.close()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # Its death is the next news.
            self.channel.send(message)

    def _with_output(self, news: News) -> News:
        if isinstance(news, LoadFailed):
            return LoadFailed(f"{news.message}\n{_tail(self._output, OUTPUT_BYTES)}".strip())
        if isinstance(news, Failing | Finished) and news.result.outcome in ("failed", "error"):
            return replace(news, output=_tail(self._output, OUTPUT_BYTES))
        if isinstance(news, Ended) and news.results:
            return replace(news, output=_tail(self._output, OUTPUT_BYTES))
        return news

    def _death(self) -> Died:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        stacks, output = _tail(self._stacks, STACKS_BYTES), _tail(self._output, OUTPUT_BYTES)
        return Died(self._process.returncode or 0, stacks, output, self.case, self.is_loading)


class Pool:
    def __init__(self, *, captures: bool) -> None:
        """Starts the first worker, which then imports the suite while cases are being selected."""
        self._workers = [Worker(captures=captures)]
        self._cases: deque[str] = deque()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.end()

    def news(self, arguments: Arguments, cases: Iterable[str]) -> Iterator[News]:
        """Until every case has been run, and every worker has ended."""
        self._cases.extend(cases)
        self._workers[0].begin(arguments)
        while self._cases or self._workers:
            if len(self._workers) < min(arguments.workers or 1, len(self._cases)):
                self._workers.append(Worker(captures=arguments.captures).begin(arguments))
                continue
            wait([worker.channel for worker in self._workers], POLL_SECONDS)
            for worker in list(self._workers):
                if (news := worker.news()) is not None:
                    yield news
                    if isinstance(news, Ended) and (death := worker.bad_exit()):
                        yield death
                    self._respond(worker, news)

    def _respond(self, worker: Worker, news: News) -> None:
        if isinstance(news, Loaded | Finished):
            worker.give(self._cases.popleft() if self._cases else None)
        elif isinstance(news, Ended | Died):
            worker.end()
            self._workers.remove(worker)


def _program() -> str:
    """With `-m` the current folder would come first, and its files could stand in for ours."""
    path = [str(Path(entry).absolute()) for entry in sys.path]
    return f"import sys; sys.path[:] = {path!a}; from kvconform.suite.worker import main; main()"


def _variables() -> dict[str, str]:
    optimize = str(sys.flags.optimize or "")
    return {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1", "PYTHONOPTIMIZE": optimize}


def _tail(file: IO[bytes], limit: int) -> str:
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), limit, max(0, size - limit)).decode(errors="replace").strip()
