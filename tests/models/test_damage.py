"""The comparison of logits notices a damaged page, and damaged files never reach the model."""

import pytest
from chats import BLOCK, TOLERANCE, Chats
from subjects import BUILDERS, load

WHOLE = slice(None)
# The hybrid's page holds 64 channels of 4 convolution inputs, then the recurrent state.
CONVOLUTION, STATE = slice(None, 256), slice(256, None)


@pytest.mark.parametrize(
    ("name", "layer", "part"),
    [
        pytest.param("smollm", 15, WHOLE, id="smollm"),
        pytest.param("sliding_window", 0, WHOLE, id="sliding_window-window"),
        pytest.param("sliding_window", 1, WHOLE, id="sliding_window-attention"),
        pytest.param("recurrent_hybrid", 0, CONVOLUTION, id="recurrent_hybrid-convolution"),
        pytest.param("recurrent_hybrid", 0, STATE, id="recurrent_hybrid-state"),
        pytest.param("recurrent_hybrid", 1, WHOLE, id="recurrent_hybrid-attention"),
    ],
)
def test_one_corrupted_page_of_one_layer_breaks_only_its_chat(name, layer, part, tmp_path, request):
    chats = Chats(load(name), tmp_path)
    manager = chats.manager
    chats.next_turn()
    (group,) = (group for group in manager.groups if layer in group.layers)
    # The first chat: a longer history could be loaded from the folder, past the damage.
    hit = manager.admit("finder", [*chats.histories[0], 0])
    position = hit - 1 if group.kind.is_recurrent else hit - hit % BLOCK - 1
    (slot,) = manager.slots("finder", group.index, position, position + 1)
    manager.release("finder")
    # The same numbers in other places, so that their size gives nothing away.
    values = manager.storage.kv(layer)[slot // group.slots_per_page][..., part]
    values.copy_(values.flip(-1))

    damaged, *others = map(chats.subject.logit_error, chats.next_turn().replies)

    print(f"{request.node.callspec.id}: a corrupted page moves a logit by {damaged:.2g}")
    assert 100 * TOLERANCE < damaged < float("inf")
    assert max(others) < TOLERANCE


@pytest.mark.parametrize("name", BUILDERS)
def test_corrupted_files_are_computed_again(name, tmp_path):
    chats = Chats(load(name), tmp_path)
    chats.next_turn()
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 0x40
        path.write_bytes(content)
    chats.restart()
    assert chats.manager.admit("finder", chats.histories[0]) > 0
    chats.manager.release("finder")

    turn = chats.next_turn()

    assert turn.reused == [0, 0, 0]
    assert max(map(chats.subject.logit_error, turn.replies)) < TOLERANCE


def test_a_batch_that_cannot_fit_is_refused_and_holds_nothing(tmp_path):
    chats = Chats(load("sliding_window"), tmp_path)
    prompts = [chats.subject.text[start : start + 200] for start in (0, 200)]
    with pytest.raises(MemoryError, match="cannot hold this batch"):
        chats.subject.runner.generate(chats.manager, prompts, max_new_tokens=1, chunk=BLOCK)
    assert [usage.in_use for usage in chats.manager.usage()] == [0, 0]
