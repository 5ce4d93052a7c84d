"""Each folder holds a release's example adapter and files that it wrote. None is ever edited."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import kvref
from kvconform.catalog import catalog, load_case
from kvconform.llm_args import manifest
from kvconform.driver.config import Subject
from kvconform.faults import FAULTS
from kvconform.gate.baseline import index_cases, read_baseline
from kvconform.report.files import read_report
from kvconform.report.folder import files_of_report
from kvconform.runner import run_case
from kvref.connectors.folder import folder_config

HERE = Path(__file__).parent


@pytest.fixture
def release(request, project):
    shutil.copytree(HERE / request.param, project.folder, dirs_exist_ok=True)
    return project.folder


def of_release(*names):
    return pytest.mark.parametrize("release", names, indirect=True)


@of_release("668f77c")
def test_example_adapter_passes_against_its_baseline(project, release):
    project.command("run", "--impl=naivekv", "--baseline=baseline.json", "--shard=1/4").expect(0)


@of_release("4438ed1")
def test_baseline_without_seed_or_symptoms_still_excuses_its_failures(project, release):
    gate = "--impl=lower_salts", "--baseline=baseline.json", "--seed=3"
    ran = project.command("run", *gate, "-k", "salt or near_scopes").expect(0, "known failures")
    assert ran.outcomes.count("known_failure") == len(read_baseline(release / "baseline.json").entries)


@of_release("4438ed1")
def test_example_in_cpp_passes_over_the_pipe(project, release, program):
    subprocess.run([program("g++"), "-std=c++17", "cpp/main.cpp"], cwd=release, check=True)
    pipe = "--impl=process", "--impl-option=command=./a.out"
    project.command("run", *pipe, "-knot thousand", "--shard=1/24").expect(0)


@of_release("4438ed1")
def test_report_folder_opens_and_is_known_for_a_reports(release):
    folder = release / "report"
    assert read_report(folder).cases[0].violated == "SCOPE-1"
    assert set(files_of_report(folder)) == {path for path in folder.rglob("*") if path.is_file()}


@of_release("668f77c", "4438ed1")
def test_every_case_id_is_still_there(release):
    present = index_cases(case.id for case in catalog())
    for name, digests in read_baseline(release / "baseline.json").suite_cases.items():
        assert set(digests.split()) <= set(present[name].split()), name


@pytest.mark.parametrize("path", sorted(HERE.glob("*/scenarios/*.json")), ids=lambda p: p.stem)
def test_scenario_still_shows_its_fault(path):
    fault, case = FAULTS[path.stem], load_case(path)
    failed, sound = (run_case(case, Subject(x, x.declare({}))) for x in (fault, fault.base))
    assert [failed.findings[0].clause] == json.loads(path.read_text())["clauses"]
    assert sound.outcome == "passed"


@of_release("668f77c")
def test_reports_of_shards_merge(project, release):
    merged = project.command("merge", "shard-1.json", "shard-2.json").expect(1, "FAILED KV-1")
    assert len(merged.outcomes) == 6


@of_release("668f77c")
def test_manifest_loads(release):
    assert len(manifest.load(release / "manifest.json").fields) == 71


def loaded_from(store, arguments, details):
    """What a new manager loads of the prompt 1, 2, 3 and so on, whose KV is the tokens' ids."""
    cache = {"tokens_per_block": 4, "max_tokens": 64, "dtype": "float32"}
    llm_args = {"kv_cache_config": cache, "kv_connector_config": folder_config(store, 2**20)}
    layers = [kvref.Layer(head_dim=1, planes=1)]
    manager = kvref.KVCacheManager(llm_args, layers, device="cpu", model="m", **arguments)
    hit = manager.admit("a", range(1, 15), **details)
    assert manager.computed(manager.reserve({"a": 2})) == set()
    return manager.storage.kv(0).flatten()[manager.slots("a", 0, 0, hit)].tolist()


SALT_AND_MEDIA = {"scope": kvref.ReuseScope(salt="alice"), "media": [kvref.Media(3, 6, b"cat")]}
LORA = {"scope": kvref.ReuseScope(1, 7)}


@pytest.mark.parametrize(
    ("name", "arguments", "details", "hit"),
    [
        ("668f77c", {}, {}, 12),
        ("4438ed1", {}, SALT_AND_MEDIA, 8),
        ("4438ed1", {"rank": (1, 2), "allgather": lambda own: [own, own]}, {}, 8),
        pytest.param("4438ed1", {}, LORA, 0, id="a LoRA id may stand for any adapter"),
        pytest.param("4438ed1", {"lora_name": int}, LORA, 8, id="the upgrade step for LoRA ids"),
    ],
)
def test_folder_store_is_hit(tmp_path, name, arguments, details, hit):
    store = shutil.copytree(HERE / name / "store", tmp_path / "store")
    assert loaded_from(store, arguments, details) == list(range(1, hit + 1))
