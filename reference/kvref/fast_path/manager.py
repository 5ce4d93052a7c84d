"""The plain manager, with calls on arrays and a fast path for decode steps."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from kvref.arguments import instance, token_counts
from kvref.errors import InvalidRequestError
from kvref.fast_path.batch import DecodeBatch
from kvref.fast_path.granted import Granted, StepArrays
from kvref.fast_path.rows import Ints, Rows
from kvref.keys import TokenArray, Tokens, token_array
from kvref.manager import PlainManager
from kvref.request import Request, RequestId
from kvref.stats import Stats
from kvref.step import Grant, Step

if TYPE_CHECKING:
    import torch


class KVCacheManager(PlainManager):
    """A paged KV cache. Admit requests; then `reserve`, run the model, and call `computed`.

    It answers as a `PlainManager` does, but decoding requests may get their pages first.
    """

    _batch: DecodeBatch | None = None

    @cached_property
    def _rows(self) -> Rows:
        return Rows(self.groups, self._lifecycle.stats)

    def rows(self, request_ids: Iterable[RequestId]) -> Ints:
        """Return each request's row number, for `step`. A request keeps it while it is live."""
        try:
            request_ids = list(request_ids)
            try:
                return self._numbers(request_ids)
            except KeyError:
                self._give_rows_to(request_ids)
                return self._numbers(request_ids)
        except TypeError:
            raise InvalidRequestError(f"{request_ids!r} is not a list of request ids") from None

    def append(self, sampled: Mapping[Any, int]) -> None:
        instance("the sampled tokens", sampled, Mapping)
        self._append(self.rows(sampled), token_array(sampled.values()))

    def reserve(self, wanted: Mapping[Any, int]) -> Step:
        if not self._rows.count_on_fast_path:
            return super().reserve(wanted)
        counts = token_counts(wanted)
        return self._reserve(self.rows(wanted), counts)

    def step(self, rows: Ints, counts: ArrayLike = 1, *, sampled: Tokens | None = None) -> Step:
        """Append a `sampled` token to each row, if they are given, and then act as `reserve`."""
        tokens = None if sampled is None else token_array(sampled)
        if tokens and type(counts) is int and counts == 1 and self._batch:
            granted = self._batch.step(rows, tokens)
            if granted is not None:
                return Step(granted, self._run_copies())
        rows = self._rows.checked(rows)
        counts = np.asarray(counts)
        is_shaped = counts.dtype.kind in "iu" and counts.shape in ((), rows.shape)
        if not is_shaped or np.count_nonzero(counts < 1):
            raise InvalidRequestError(f"counts are positive integers, one for each row: {counts}")
        if tokens is not None:
            self._append(rows, tokens)
        counts = np.full(len(rows), counts)
        if self._rows.count_on_fast_path:
            return self._reserve(rows, counts)
        request_ids = [request.id for request in self._rows.requests[rows]]
        return super().reserve(dict(zip(request_ids, counts.tolist(), strict=True)))

    def computed(self, step: Step) -> set[RequestId]:
        granted = self._from_the_fast_path(step)
        if granted is None:
            return super().computed(step)
        if self._batch and self._batch.report(granted):
            return set()
        grants = self._take_off_fast_path(granted, np.not_equal).values()
        self._check_are_next(grants)
        self._rows.history[granted.rows] = granted.stops
        return self._lifecycle.end_step(grants)

    def release(self, request_id: RequestId) -> None:
        super().release(request_id)
        self._rows.discard(request_id)

    def take_stats(self) -> Stats:
        for request in self._rows.with_new_blocks():
            self._leave(request)
        return super().take_stats()

    def arrays(self, step: Step, group: int = 0) -> StepArrays:
        """Return, on the host, the slots and block tables of a step that is yet to run."""
        granted = self._from_the_fast_path(step)
        if self._batch and self._batch.is_last_and_pending(granted):
            return self._batch.arrays(self._group(group))
        if granted is None:
            instance("a step", step, Step)
            granted = self._as_arrays(step.granted)
        grants = self._take_off_fast_path(granted, np.greater)
        self._check_are_pending(grants.values())
        return granted.arrays(self._group(group), grants)

    def block_table(self, step: Step, group: int = 0) -> "torch.Tensor":
        arrays = self.arrays(step, group)
        chosen = self._group(group)
        size = chosen.tokens_per_block // chosen.kernel_blocks
        block_starts = np.arange(0, arrays.stops.max(initial=0), size)
        is_reserved = block_starts < arrays.stops[:, None]
        return self.storage.upload(arrays.tables[arrays.rows, : len(block_starts)] * is_reserved)

    def slot_mapping(self, step: Step, group: int = 0) -> "torch.Tensor":
        return self.storage.upload(self.arrays(step, group).slots)

    def _request_for_call(self, request_id: RequestId) -> Request:
        """A call of the plain manager takes the requests that it names off the fast path."""
        request = super()._request_for_call(request_id)
        self._leave(request)
        return request

    def _leave(self, request: Request) -> None:
        self._end_batch()
        self._rows.leave(request)

    def _end_batch(self) -> None:
        if self._batch:
            self._batch.write_back()
            self._batch = None

    def _take_off_fast_path(self, granted: Granted, compare: np.ufunc) -> dict[int, Grant]:
        """Take off the fast path the requests of a step that need the plain manager's checks.

        A grant is out of turn if `compare(history, start)` holds for its row. Returns the grants
        of the requests that are off the fast path, by their place in the step.
        """
        if self._batch:
            self._batch.write_back()
        is_out_of_turn = compare(self._rows.history[granted.rows], granted.starts)
        grants = granted.take_off_fast_path(is_out_of_turn)
        if grants:
            self._batch = None
        return grants

    def _numbers(self, request_ids: list[RequestId]) -> Ints:
        return np.fromiter(map(self._rows.numbers.__getitem__, request_ids), np.int64)

    def _give_rows_to(self, request_ids: Iterable[RequestId]) -> None:
        for request_id in request_ids:
            if request_id not in self._rows.numbers:
                self._rows.add(self._request_for_call(request_id))

    def _append(self, rows: Ints, sampled: TokenArray) -> None:
        """Add a token to each row, or to none if one of them may not have it."""
        tokens = np.frombuffer(sampled, np.uint32)
        if len(tokens) != len(rows):
            raise InvalidRequestError(f"{len(tokens)} tokens were sampled for {len(rows)} rows")
        self._end_batch()
        is_plain = self._rows.length[rows] >= self._rows.end[rows]
        if np.count_nonzero(is_plain):
            requests = self._rows.requests[rows[is_plain]]
            self._append_and_enter(requests.tolist(), tokens[is_plain].tolist())
            rows = rows[~is_plain]
            tokens = tokens[~is_plain]
        self._rows.append(rows, tokens)

    def _append_and_enter(self, requests: Sequence[Request], tokens: list[int]) -> None:
        """Append as the plain manager does, and put on the fast path each request that may go."""
        for request in requests:
            self._rows.leave(request)
        self._lifecycle.append(requests, tokens)
        for request in requests:
            end = self._end_of_fast_path(request)
            if end > request.reserved:
                self._rows.enter(request, end)

    def _end_of_fast_path(self, request: Request) -> int:
        """Return the length up to which the request's steps need no commit, copy or freeing."""
        # A connector is told of every request at every step.
        if self._lifecycle.link or request.history < request.prompt_length:
            return 0
        if not request.resident or request.borrowed is not None or request.pending:
            return 0
        end = request.max_length
        for group in self.groups:
            if group.frees_blocks:
                end = min(end, group.next_stale(request.history) - 1)
        return end

    def _reserve(self, rows: Ints, counts: Sequence[int] | Ints) -> Step:
        """The rows on the fast path are served first, and then the others, in their order."""
        self._end_batch()
        starts, stops, others = self._rows.reserve(rows)
        refused = []
        for place in others:
            request = self._rows.requests[rows.item(place)]
            self._rows.leave(request)
            span = self._lifecycle.grant(request, int(counts[place]))
            if span:
                starts[place] = span.start
                stops[place] = span.stop
            else:
                refused.append(place)
        if refused:
            rows, starts, stops = np.delete([rows, starts, stops], refused, axis=1)
        granted = Granted(self._rows, rows, starts, stops, self._rows.time)
        if len(rows) and not others:
            self._batch = DecodeBatch(self._rows, granted, self.groups[0].tokens_per_block)
        return Step(granted, self._run_copies())

    def _from_the_fast_path(self, step: Step) -> Granted | None:
        """Return the step's grants if this manager's fast path made the step, or else `None`."""
        granted = step.granted if isinstance(step, Step) else None
        if type(granted) is Granted and granted.all_rows is self._rows:
            return granted
        return None

    def _as_arrays(self, spans: Mapping[Any, range]) -> Granted:
        starts = np.array([span.start for span in spans.values()], np.int64)
        stops = np.array([span.stop for span in spans.values()], np.int64)
        return Granted(self._rows, self.rows(spans), starts, stops, time=0)
