"""A continuous-batching loop on a cache manager, with chunked prefill and preemption."""

import random
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from queue import SimpleQueue

from paged_canary import PagedCanary

from kvconform.canary.vocabulary import mode_of, modes_after, word
from kvconform.protocol import Admission, Manager, Reason, Request, Scope

CHUNK = 200
MOST_RUNNING = 8
_EMPTY_STEPS_BEFORE_PREEMPTION = 3

_ids = count()


@dataclass(eq=False)
class Job:
    """One choice of one request."""

    tokens: list[int]
    max_tokens: int
    output: "SimpleQueue[tuple[Job, int | Exception | None]]"
    """The queue that receives each token of the reply, and then `None` or an error."""
    scope: Scope
    conversation: str | None
    samples: bool
    name: str = field(default_factory=lambda: f"job-{next(_ids)}")
    generated: int = 0
    computed: int = 0
    cached_tokens: int | None = None
    is_aborted: bool = False


class Engine:
    def __init__(self, manager: Manager, model: PagedCanary) -> None:
        self._manager, self._model = manager, model
        self._arrivals: SimpleQueue[Job | None] = SimpleQueue()
        self._waiting: deque[Job] = deque()
        self._running: dict[str, Job] = {}
        self._most_running = MOST_RUNNING
        """A preemption lowers this limit until a job ends, to keep the preempted job waiting."""
        self._empty_steps = 0

    def submit(self, job: Job | None) -> None:
        """Queue a job, or with `None` stop the engine."""
        self._arrivals.put(job)

    def run(self) -> None:
        try:
            while self._take_arrivals():
                self._step()
                time.sleep(0)  # Lets the threads of the requests have their turn.
        except Exception as error:  # The manager may be in any state, so nothing more is served.
            for job in [*self._running.values(), *self._waiting]:
                job.output.put((job, error))
            for job in iter(self._arrivals.get, None):
                job.output.put((job, error))

    def _take_arrivals(self) -> bool:
        """Queue the new jobs, waiting for one if idle. Return False if the engine is to stop."""
        while not self._arrivals.empty() or not (self._running or self._waiting):
            job = self._arrivals.get()
            if job is None:
                return False
            self._waiting.append(job)
        return True

    def _step(self) -> None:
        for job in [job for job in self._running.values() if job.is_aborted]:
            self._end(job, "aborted")
        self._admit()
        wanted = {
            name: min(CHUNK, len(job.tokens) - job.computed) for name, job in self._running.items()
        }
        if not wanted:
            return
        step = self._manager.reserve(wanted)
        for name in step.preempted:
            self._running[name].computed = 0
        self._model.copy(step.copies)
        payloads = {}
        for name, span in step.granted.items():
            job = self._running[name]
            payloads[name] = self._model.forward(name, job.tokens, span, job.scope.lora_id or 0)
        self._manager.computed(step.granted)
        for name, span in step.granted.items():
            self._advance(self._running[name], span, payloads[name])
        self._empty_steps = 0 if step.granted else self._empty_steps + 1
        if self._empty_steps == _EMPTY_STEPS_BEFORE_PREEMPTION:
            self._preempt_the_latest()

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._most_running:
            job = self._waiting[0]
            request = Request(job.name, [*job.tokens], job.scope, conversation=job.conversation)
            if self._manager.admit(request) is not Admission.REFUSED:
                job.computed = 0
                self._running[job.name] = job
            elif self._running:
                return
            else:
                job.output.put((job, MemoryError("the manager refuses the request")))
            self._waiting.popleft()

    def _advance(self, job: Job, span: range, payload: int) -> None:
        if job.cached_tokens is None:
            job.cached_tokens = span.start
        job.computed = span.stop
        if span.stop < len(job.tokens):
            return
        modes = modes_after(mode_of(job.tokens[-1]))
        token = word(random.choice(modes) if job.samples else modes[0], payload)
        job.generated += 1
        job.output.put((job, token))
        if job.generated == job.max_tokens:
            self._end(job, "finished")
        else:
            job.tokens.append(token)
            self._manager.append({job.name: token})

    def _preempt_the_latest(self) -> None:
        self._empty_steps = 0
        *others, job = self._running.values()
        if not others:
            self._end(job, "aborted", MemoryError("the pool has no room for the request"))
            return
        self._manager.release(job.name, "preempted")
        del self._running[job.name]
        self._waiting.appendleft(job)
        self._most_running = len(others)

    def _end(self, job: Job, reason: Reason, error: Exception | None = None) -> None:
        self._manager.release(job.name, reason)
        del self._running[job.name]
        self._most_running = MOST_RUNNING
        job.output.put((job, error))
