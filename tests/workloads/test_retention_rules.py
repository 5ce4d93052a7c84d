"""`--retention` and `--subagent-ids`, on traces that are small enough to count by hand."""

import pytest

POOL = "--tokens-per-block=4", "--capacity=24", "--set=enable_partial_reuse=false"


def request(seconds, *ids):
    return {"t": seconds, "in": 4 * len(ids), "out": 1, "hash_ids": list(ids)}


def parent_with_subagent(*inner):
    """The parent's second turn extends its first, 100 s later."""
    subagent = {"t": 50, "type": "subagent", "requests": list(inner)}
    requests = [request(0, 1, 2), subagent, request(100, 1, 2, 3)]
    return [{"id": "a", "block_size": 4, "requests": requests}]


FLOOD = parent_with_subagent(request(50, 11, 12, 13), request(60, 21, 22, 23))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("priority=35", 0),
        ("priority=80,requests=parents", 8),
        ("priority=80,requests=parents,stop=4", 4),
        ("priority=80,requests=parents,seconds=70", 8),
        ("priority=80,requests=parents,seconds=40", 0),
        ("priority=10, requests=subagents", 8),
        ("priority=80,requests=parents,tokens=reply", 0),
    ],
)
def test_retention_decides_whether_a_parent_outlasts_its_subagent(reused, rule, expected):
    assert reused(FLOOD, *POOL, f"--retention={rule}") == expected


@pytest.mark.parametrize(("seconds", "expected"), [(3, 512), (1, 0)])
def test_timestamps_in_milliseconds_drive_the_clock(reused, seconds, expected):
    """The third prompt evicts the first only if the priority of the first has run out."""
    prompts = [(0, [1]), (2000, [2, 3]), (2000, [4]), (2000, [1, 5])]
    trace = [{"timestamp": t, "input_length": 512 * len(x), "hash_ids": x} for t, x in prompts]
    rule = f"--retention=priority=80,seconds={seconds},stop=512"
    tail = "--retention=priority=50,start=512"
    assert reused(trace, "--tokens-per-block=512", "--capacity=1536", rule, tail) == expected


@pytest.mark.parametrize(
    ("ids", "drops", "expected"), [("own", False, 20), ("parent", False, 12), ("parent", True, 20)]
)
def test_subagent_with_its_parents_id_releases_that_turn(reused, ids, drops, expected):
    trace = parent_with_subagent(request(50, 11), request(51, 11, 12), request(52, 11, 12, 13))
    settings = {"policy": "per_conversation", "max_num_turns": 2, "drop_extended_turns": drops}
    options = [f"--set=block_reuse_config.{key}={value}" for key, value in settings.items()]
    model = "--layers=full,window:4", "--tokens-per-block=4"
    assert reused(trace, *model, f"--subagent-ids={ids}", *options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--retention=80"], "priority: Field required"),
        (["--retention=priority=1,priority=2"], "a key is given twice"),
        (["--retention=priority=101"], "less than or equal to 100"),
        (["--retention=priority=1,second=3"], "second: Extra inputs"),
        (["--retention=priority=1,start=4,stop=4"], "stop must lie after start"),
        (["--retention=priority=1,tokens=reply,stop=4"], "a reply has one priority"),
        (["--retention=priority=1", "--retention=priority=2,requests=parents"], "same tokens"),
        (["--retention=priority=1", "--impl=kvconform.faults:like-upstream"], "retention_ranges"),
        (["--subagent-ids=theirs"], "takes own or parent"),
    ],
)
def test_bad_option_is_named(command, options, message):
    assert message in " ".join(command("simulate", FLOOD, *options, status=2).split())
