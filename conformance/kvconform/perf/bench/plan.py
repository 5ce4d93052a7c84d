"""What one run of the benchmark measures, and whether its pool is large enough for that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvconform.driver.config import MOST_BLOCKS, Subject
from kvconform.driver.errors import NoVerdict
from kvconform.perf.workloads.schedule import Turn

DECODE_TOKENS = 512
STEPS_PER_TURN = 16
TRACE_BATCH = 32


@dataclass(frozen=True)
class Plan:
    block_sizes: Sequence[int]
    prompts: Sequence[int]
    batches: Sequence[int]
    """How many requests decode together."""
    pool: int
    fill_tokens: int
    """The length of the prompts that fill the pool before anything is measured."""
    rounds: int
    is_cpu_time: bool
    """Whether the clock counts only while this thread runs, and not while it is preempted."""
    reply_tokens: int
    times_parts: bool
    """Whether admission, decode steps, release and probes are also timed on their own."""
    trace: Sequence[Turn] = ()

    @property
    def longest_decode(self) -> int:
        return DECODE_TOKENS + max(self.block_sizes) + self.rounds * STEPS_PER_TURN

    @property
    def longest(self) -> int:
        """The most tokens that any request reaches."""
        whole = max(self.prompts) + max(self.block_sizes) + self.reply_tokens
        return max(whole, self.longest_decode, self.fill_tokens, *self._trace_lengths())

    @property
    def largest_batch(self) -> int:
        return max(*self.batches, TRACE_BATCH if self.trace else 1)

    @property
    def whole_requests(self) -> list[tuple[int, int]]:
        """Each prompt length with each batch size, 1 included, that the pool has room for."""
        return [
            (length, batch)
            for length in self.prompts
            for batch in sorted({1, *self.batches})
            if batch * self._room_for_request(length) <= self.pool
        ]

    def _room_for_request(self, prompt_length: int) -> int:
        return prompt_length + self.reply_tokens + 2 * max(self.block_sizes)

    def _trace_lengths(self) -> list[int]:
        return sorted(turn.prompt.length + turn.output for turn in self.trace)

    def sizes_for(self, subject: Subject) -> list[int]:
        taken = subject.declaration.block_sizes or self.block_sizes
        return [block for block in self.block_sizes if block in taken]

    def check(self, subjects: Mapping[str, Subject]) -> None:
        decoding = max(self.batches) * (self.longest_decode + 2 * max(self.block_sizes))
        tracing = sum(self._trace_lengths()[-TRACE_BATCH:]) + TRACE_BATCH * max(self.block_sizes)
        one_request = self._room_for_request(max(self.prompts))
        least = max(decoding, tracing, one_request, 2 * max(self.prompts), 2 * self.fill_tokens)
        if self.pool < least:
            raise NoVerdict(f"these operations need --capacity={least} or more")
        if self.pool > MOST_BLOCKS * min(self.block_sizes):
            raise NoVerdict(f"--capacity is more than the limit of {MOST_BLOCKS:,} blocks")
        for name, subject in subjects.items():
            if not self.sizes_for(subject):
                taken = sorted(subject.declaration.block_sizes or ())
                raise NoVerdict(f"{name} takes only blocks of {taken}. Pass --tokens-per-block.")
