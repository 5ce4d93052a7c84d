"""Drives exllamav3's `Generator`, `Job` and `PageTable`, with its host tier and recurrent states.

Option: `checkout=PATH`.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from _exllamav3 import (
    CHECKPOINTS,
    HOST_KV,
    KV,
    STATES,
    UNLIMITED,
    Move,
    begin_decode,
    load,
    new_generator,
    new_job,
    sample,
    use_page_size,
)

from kvconform import protocol as kv

BLOCK_SIZES = [4, 16]
PLACEHOLDER = 0
POOLS = {KV: 0, HOST_KV: 1, STATES: 1, CHECKPOINTS: 2}
"""The pool of each kind of memory. Two kinds share index 1, as no setup has both."""


class Adapter:
    """exllamav3 reserves a job's pages when it starts the job, and runs a pass for each prefill.

    A job without `max_tokens` has `max_rq_tokens`: it reserves to the end of a page, and then
    queues itself again.
    """

    def __init__(self, setup: kv.Setup) -> None:
        self.package = load(setup.options["checkout"])
        self.size = setup.tokens_per_block
        self.attention = [i for i, layer in enumerate(setup.layers) if layer.kind == "full"]
        self.recurrent = [i for i, layer in enumerate(setup.layers) if layer.kind == "recurrent"]
        host_bytes = setup.llm_args["kv_cache_config"].get("host_cache_size") or 0
        self.host_pages = host_bytes // setup.block_bytes
        if self.recurrent and not self.attention:
            raise kv.UnsupportedSetupError("it finds a checkpoint by a page of attention")
        if self.recurrent and self.host_pages:
            raise kv.UnsupportedSetupError("its host tier holds attention alone")
        self.generator = new_generator(
            self.package,
            setup.blocks,
            self.size,
            self.host_pages,
            is_recurrent=bool(self.recurrent),
        )
        self.model, self.table = self.generator.model, self.generator.pagetable
        self.jobs: dict[str, Any] = {}
        self.positions: dict[str, int] = {}
        """Where the last grant of each running request has ended."""
        self.decoding: set[str] = set()
        self.requeuing: set[str] = set()

    def layout(self) -> kv.Layout:
        # Defragmentation has one scratch page.
        pools = [kv.Pool(self.table.max_pages, self.size, reserved=1)]
        if self.host_pages:
            pools.append(kv.Pool(self.host_pages, self.size, tier="host"))
        groups = [kv.Group(self.attention)]
        if self.recurrent:
            pools.append(kv.Pool(self.table.max_pages, 1))
            pools.append(kv.Pool(self.table.max_pages, 1, tier="host"))
            groups.append(kv.Group(self.recurrent, POOLS[STATES]))
        traits = kv.Traits(
            publishes="reserved",
            reuses_generated=True,
            hit_granularity=self.size,
            retention="prompt_end",
            spare_pages=1,
            clears_states=True,
        )
        return kv.Layout(self.size, pools, groups, traits)

    def admit(self, request: kv.Request) -> kv.Admission:
        use_page_size(self.package, self.size)
        limit = {"max_rq_tokens": 2}
        if request.max_tokens is not None:
            # The step of the last token that is appended samples one more.
            limit = {"max_new_tokens": request.max_tokens + 1}
        salt = request.scope.salt
        job = new_job(self.package, request.tokens, max_skips=UNLIMITED, cache_salt=salt, **limit)
        try:
            self.generator.enqueue(job)
        except AssertionError as error:
            if "cannot be enqueued" not in str(error):
                raise
            return kv.Admission.REFUSED
        self.jobs[request.id] = job
        return kv.Admission.QUEUED

    def append(self, sampled: Mapping[str, int]) -> None:
        """Replace the placeholder with which the last step was reported."""
        for request, token in sampled.items():
            self.jobs[request].sequences[0].sequence_ids.torch()[0, -1] = token

    def reserve(self, wanted: Mapping[str, int]) -> kv.Reservation:
        use_page_size(self.package, self.size)
        for request in wanted:
            if request in self.requeuing:
                self.requeue(request)
        self.generator.iterate_start_jobs([])

        granted: dict[str, range] = {}
        copies = self.take_copies(after=None)
        for request, count in wanted.items():
            if self.jobs[request] in self.generator.active_jobs:
                span = self.plan_pass(request, count)
                is_stash = self.has_just_stashed()
                previous = next(reversed(granted), None)
                copies += self.take_copies(after=request if is_stash else previous)
                if span:
                    granted[request] = span

        running = [request for request in wanted if request in self.positions]
        preempted = [request for request in running if self.has_lost_its_place(request, granted)]
        skipped = [r for r in running if r in granted and granted[r].start > self.positions[r]]
        for request in preempted:
            del self.positions[request]
        self.positions |= {request: span.stop for request, span in granted.items()}
        return kv.Reservation(granted, preempted, copies, skipped=skipped)

    def requeue(self, request: str) -> None:
        """What `Generator.iterate_gen` does with a job that has filled its pages."""
        self.requeuing.remove(request)
        job = self.jobs[request]
        if self.recurrent:
            job.maybe_stash_recurrent(self.generator.recurrent_cache, self.size)
        job.commit_recurrent_checkpoint()
        job.deallocate_pages()
        self.generator.active_jobs.remove(job)
        self.generator.pending_jobs.insert(0, job.prepare_for_requeue())

    def plan_pass(self, request: str, count: int) -> range:
        """A chunk is whole pages. A prompt's last token is computed as a decode step is."""
        job = self.jobs[request]
        seq = job.sequences[0]
        if job.is_finished:  # It has reached the end of the cache.
            return range(0)
        is_last_chunk = count >= len(seq.sequence_ids) - seq.kv_position
        job.prefill([], None if is_last_chunk else -(-count // self.size) * self.size)
        start = self.model.passes.pop().start if self.model.passes else seq.kv_position
        if self.has_just_stashed() or not job.is_prefill_done():
            return range(start, seq.kv_position)
        begin_decode(job)
        self.decoding.add(request)
        return range(start, seq.kv_position + 1)

    def has_just_stashed(self) -> bool:
        """Whether the pass that was just planned is followed by a checkpoint of its state."""
        return any(move.target_memory == CHECKPOINTS for move in self.model.moves)

    def has_lost_its_place(self, request: str, granted: Mapping[str, range]) -> bool:
        if request in granted:
            return granted[request].start < self.positions[request]
        return self.jobs[request] not in self.generator.active_jobs

    def take_copies(self, after: str | None) -> list[kv.Copy]:
        copies = [self.copy(move, after) for move in self.model.moves]
        self.model.moves.clear()
        return copies

    def copy(self, move: Move, after: str | None) -> kv.Copy:
        width = self.size if move.target_memory in (KV, HOST_KV) else 1
        source = None if move.source is None else move.source * width
        pools = POOLS[move.source_memory], POOLS[move.target_memory]
        return kv.Copy(source, move.target * width, move.tokens, *pools, after)

    def slots(self, request: str, group: int, start: int, stop: int) -> list[int]:
        if group == 1:
            return [self.jobs[request].recurrent_state.target.slot] * (stop - start)
        table = self.jobs[request].sequences[0].block_index_tensor[0].tolist()
        return [table[at // self.size] * self.size + at % self.size for at in range(start, stop)]

    def computed(self, granted: Mapping[str, range]) -> None:
        use_page_size(self.package, self.size)
        for request in granted:
            if request in self.decoding and sample(self.jobs[request], PLACEHOLDER):
                self.requeuing.add(request)
        self.decoding.clear()
        if self.recurrent:
            self.generator.recurrent_checkpoint()

    def release(self, request: str, reason: kv.Reason) -> None:
        use_page_size(self.package, self.size)
        self.requeuing.discard(request)
        self.positions.pop(request, None)
        self.generator.cancel(self.jobs.pop(request))

    def usage(self) -> list[kv.Usage]:
        idle = self.table.unreferenced_pages.values()
        cached = sum(page.kv_position > 0 for page in idle)
        usages = [kv.Usage(len(self.table.referenced_pages), cached, len(idle) - cached)]
        if self.host_pages:
            on_host = len(self.generator.cpu_page_cache)
            usages.append(kv.Usage(0, on_host, self.host_pages - on_host))
        if self.recurrent:
            total, stashed = self.table.max_pages, len(self.generator.recurrent_cache)
            free_states = len(self.model.free_states)
            usages.append(kv.Usage(total - free_states, 0, free_states))
            usages.append(kv.Usage(0, stashed, len(self.model.free_checkpoints)))
        return usages

    def cached_pages(self) -> list[kv.CachedPage]:
        size = self.size
        on_device = [page for page in self.table.all_pages if page.kv_position]
        pages = [kv.CachedPage(0, page.page_index * size, page.kv_position) for page in on_device]
        if self.host_pages:
            entries = self.generator.cpu_page_cache.entries.values()
            pages += [kv.CachedPage(0, entry["slot"] * size, size, pool=1) for entry in entries]
        if self.recurrent:
            stashes = self.generator.recurrent_cache.values()
            handles = [stash["target"]["tp_handle"] for stash in stashes]
            pages += [kv.CachedPage(1, handle, 1, POOLS[CHECKPOINTS]) for handle in handles]
        unlisted_copies = [self.copy(move, after=None) for move in self.model.moves]
        return [page.before(unlisted_copies) for page in pages]

    def close(self) -> None:
        self.generator.filter_pool.shutdown()


class Implementation:
    def declare(self, options: Mapping[str, str]) -> kv.Declaration:
        if options.keys() != {"checkout"}:
            raise ValueError("pass --impl-option checkout=PATH")
        load(options["checkout"])
        return kv.Declaration(
            name="exllamav3",
            version=import_module("exllamav3.version").__version__,
            capabilities={
                kv.Capability.REUSE,
                kv.Capability.PARTIAL_REUSE,
                kv.Capability.CACHED_PAGES,
                kv.Capability.SALT,
                kv.Capability.HOST_TIER,
                kv.Capability.RECURRENT,
                kv.Capability.MAX_TOKENS,
            },
            block_sizes=BLOCK_SIZES,
            warnings=["exllamav3's page size, a constant of 256, is replaced."],
        )

    def create(self, setup: kv.Setup) -> kv.Manager:
        return Adapter(setup)


kvconform_implementation: kv.Implementation = Implementation()
