"""Shards, merged, give the verdict and the cases of one run. Anything less gives no verdict."""

import json
import shutil

import pytest

FAILING = [
    "--impl=kvconform.faults:K7",
    "--case=evicted_prefix_is_computed_and_cached_again",
    "--case=decode_from_a_single_token",
]


def shard(project, name, *arguments):
    project.command("run", *arguments)
    shutil.copytree(project.report_folder, project.folder / name)
    return name


def test_merged_shards_are_the_whole_run(project):
    whole = project.command("run", *FAILING).expect(1)
    names = [shard(project, f"s{i}", *FAILING, f"--shard={i}/3") for i in (2, 3, 1)]
    merged = project.command("merge", *names[:2], f"{names[2]}/report.json").expect(
        1, "FAILED KV-1"
    )
    assert merged.report["cases"] == whole.report["cases"]
    assert merged.report["selection"] == whole.report["selection"]
    failed = next(case for case in merged.report["cases"] if case["outcome"] == "failed")
    assert json.loads((project.report_folder / failed["scenario"]).read_text())["steps"]

    entries = [
        {"case": case["id"], "clause": case["findings"][0]["clause"]}
        for case in whole.report["cases"]
        if case["outcome"] == "failed"
    ]
    project.write("known.json", json.dumps({"version": 1, "known_failures": entries}))
    project.command("merge", *names, "--baseline=known.json").expect(0, "known failures")


def test_anything_but_the_shards_of_one_run_gives_no_verdict(project):
    sound = ["--impl-option=memory=listed", "--case=probe_holds_no_page"]
    one, two = (shard(project, f"s{i}", *sound, f"--shard={i}/2") for i in (1, 2))
    project.command("merge", one, two).expect(0)
    project.write("junk.json", "[1")
    for others, phrase in [
        ([], "missing: 2/2"),
        ([one + "/report.json", two, shard(project, "again", *sound, "--shard=1/2")], "1/2, 1/2"),
        ([shard(project, "seed", *sound, "--shard=2/2", "--seed=1")], "differ in: seed"),
        ([shard(project, "broken", "--impl=nothing", "--shard=2/2")], "did not finish"),
        ([shard(project, "plain", *sound)], "not the report of a run with --shard"),
        (["junk.json"], "not valid JSON"),
        (["absent"], "No such file"),
    ]:
        project.command("merge", one, *others).expect(2, phrase)


def test_merge_never_overwrites_a_shard(project):
    name = shard(
        project, "s1", "--impl-option=memory=listed", "--case=probe_holds_no_page", "--shard=1/1"
    )
    project.shell(f"kvconform merge {name} --report {name}").expect(2, "overwrite")
    project.command("merge", name).expect(0)


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "a/b", "1/999999"])
def test_impossible_shard_is_refused(project, text):
    project.command("run", f"--shard={text}").expect(2, "--shard")
