"""A model that is served from kvref's pages gives the logits of one that has no cache."""

from dataclasses import dataclass

import pytest
from chats import CHUNK, TOLERANCE, Chats, Round
from subjects import BUILDERS, Subject, load

from kvref import Recurrent


@dataclass
class Story:
    subject: Subject
    groups: set[int]
    first: Round
    from_device: Round
    crowding: Round
    from_host: Round
    flooding: list[Round]
    after_eviction: Round
    after_restart: Round

    @property
    def rounds(self) -> list[Round]:
        turns = [self.first, self.from_device, self.from_host]
        return [*turns, self.crowding, *self.flooding, self.after_eviction, self.after_restart]


@pytest.fixture(scope="module", params=BUILDERS)
def story(request, tmp_path_factory) -> Story:
    chats = Chats(load(request.param), tmp_path_factory.mktemp("store"))
    first, from_device = chats.next_turn(), chats.next_turn()
    crowding, from_host = chats.fillers(), chats.next_turn()
    flooding, after_eviction = [chats.fillers(), chats.fillers()], chats.next_turn()
    chats.restart()
    return Story(
        chats.subject,
        {group.index for group in chats.manager.groups},
        first,
        from_device,
        crowding,
        from_host,
        flooding,
        after_eviction,
        after_restart=chats.next_turn(),
    )


def test_every_computed_position_has_the_stock_logits(story):
    worst = max(story.subject.logit_error(r) for each in story.rounds for r in each.replies)
    print(f"{story.subject.name}: the largest logit difference is {worst:.1e}")
    assert worst < TOLERANCE


def test_prompts_are_chunked_and_share_steps_with_decoding(story):
    prompts = [len(reply.prompt) for reply in story.first.replies]
    steps = [step.granted for step in story.first.steps]
    assert max(len(span) for step in steps for span in step.values()) == CHUNK < min(prompts)
    decoding = [{span.start >= prompts[i] for i, span in step.items()} for step in steps]
    assert {True, False} in decoding


def test_a_turn_resumes_inside_a_block(story):
    turn = story.from_device
    for reused, earlier in zip(turn.reused, story.first.replies, strict=True):
        assert reused >= len(earlier.prompt)
    assert turn.stats.partial_reused_blocks > 0
    assert turn.groups_copied(from_host=False, to_host=False) == story.groups


def test_pages_of_every_group_go_to_the_host_and_come_back(story):
    turn = story.from_host
    offloaded = [each.groups_copied(from_host=False, to_host=True) for each in story.rounds]
    assert set().union(*offloaded) == story.groups
    assert turn.groups_copied(from_host=True, to_host=False) == story.groups
    for kept, earlier in zip(turn.in_memory, story.from_device.replies, strict=True):
        assert kept >= len(earlier.prompt)


def test_evicted_chats_are_loaded_from_the_folder(story):
    turn = story.after_eviction
    for kept, reused, kept_before in zip(
        turn.in_memory, turn.reused, story.from_host.in_memory, strict=True
    ):
        assert kept < kept_before < reused


def test_a_new_manager_goes_on_from_the_folder(story):
    turn = story.after_restart
    assert turn.in_memory == [0, 0, 0]
    for reused, before in zip(turn.reused, story.after_eviction.reused, strict=True):
        assert reused > before


def test_a_recurrent_state_is_restored_from_a_snapshot(story):
    has_state = any(layer.kind == Recurrent() for layer in story.subject.runner.layers)
    assert has_state == (story.subject.name == "recurrent_hybrid")
    for turn in (story.from_device, story.from_host):
        assert turn.stats.snapshot_hits == (len(turn.replies) if has_state else 0)
