"""A replay in which nothing is evicted, on a pool that is little larger than it has to be."""

import gc
from collections.abc import Iterable

from kvconform.driver.config import Subject
from kvconform.driver.rules import blocks_for
from kvconform.perf.workloads.replay import Passes, Replay, Totals
from kvconform.perf.workloads.schedule import Turn
from kvconform.perf.workloads.settings import EXTRA_BLOCKS, Settings
from kvconform.perf.workloads.survey import Survey


def replay_unbounded(
    subject: Subject,
    settings: Settings,
    passes: Passes,
    survey: Survey,
    *,
    check: bool,
    decode: bool,
) -> Totals:
    """Replay the trace without evicting anything.

    The pool first has room for the distinct tokens. A manager that caches several copies of some
    tokens may fill that, and then the replay starts over on a pool twice as large.
    """
    room = survey.distinct_tokens + survey.longest
    every_token = survey.input_tokens + survey.output_tokens
    while room < every_token:
        config = settings.config(subject, survey, room)
        replay = Replay(subject, config, check=check, decode=decode)
        served_all = _serve_while_there_is_room(replay, passes(), config.block)
        replay.close()
        if served_all:
            return replay.totals
        del replay
        gc.collect()  # Or both pools would be in memory at once.
        room *= 2
    config = settings.config(subject, survey, every_token)
    return Replay(subject, config, check=check, decode=decode).run(passes())


def _serve_while_there_is_room(replay: Replay, turns: Iterable[Turn], block: int) -> bool:
    """Returns False before the first request that might evict."""
    surely_free = 0  # A manager may go through its whole pool to count, so it is seldom asked.
    for turn in turns:
        needed = blocks_for(turn.prompt.length + turn.output, block) + EXTRA_BLOCKS
        if needed > surely_free:
            surely_free = replay.free_blocks()
        if needed > surely_free:
            return False
        reused = replay.serve(turn)
        surely_free -= needed - reused // block
    return True
