import re
from pathlib import Path

import pytest
from safetensors.torch import load_file

from outlast import InputError
from outlast.errors import DamagedError
from outlast.runs.journal import metadata

LOOPS = Path(__file__).with_name("loops.py")


def job(function, ranks=1, **params):
    return {"entrypoint": f"{LOOPS}:{function}", "params": params, "compute": {"ranks": ranks, "max_failures": 0}}


def completed(run):
    assert run.state == "completed", "\n".join(line["text"] for line in run.logs())
    return run


def test_ranks_have_a_process_group_and_reports_keep_their_order_and_values(run_job):
    run = completed(run_job(job("identity", ranks=2), "compute.env.GIVEN=a b"))
    first, *rest = run.metrics()
    assert first.items() >= {"total": 3, "from_one": 1, "given": "a b", "ranks": 2, "local": 2, "device": "cpu"}.items()
    assert [(r["step"], r["value"], r["numpy"], r["nan"]) for r in rest] == [
        (n, n - 1, 0.5, None) for n in range(2, 2000)
    ]
    assert "no checkpoint holds the steps after 0" in run.status()["warnings"][0]


def test_every_kind_of_state_comes_back_and_is_stored_as_safetensors(run_job):
    (checkpoint,) = completed(run_job(job("round_trip"))).checkpoints()
    stored, loaded = load_file(Path(checkpoint.path) / "model-0.safetensors"), checkpoint.load()
    assert stored["model.0.weight"].equal(loaded["model"]["1.weight"]) and "model.1.weight" not in stored
    assert {path.suffix for path in Path(checkpoint.path).iterdir()} == {".safetensors", ".json"}


def test_sharded_and_per_rank_state_continues_on_another_number_of_ranks(run_job):
    assert run_job(job("sharded", ranks=2)).status()["message"].endswith("saved")
    saved = completed(run_job(job("sharded", ranks=3))).checkpoint().load()
    assert saved["w"].flatten().tolist() == list(range(35)) and saved["own"] == [0, 1]


def test_each_rank_gets_its_own_buffers_back_and_a_reader_gets_rank_0s(run_job):
    assert run_job(job("buffers", ranks=2)).status()["message"].endswith("saved")
    run = completed(run_job(job("buffers", ranks=2)))
    saved, mean = run.checkpoint().load(), list(run.metrics())[-1]["mean"]
    assert saved["apart"]["3.running_mean"][0].item() == mean
    stored = load_file(Path(run.checkpoint().path) / "apart-1.safetensors")
    assert {name.rpartition(".")[2] for name in stored if "@" in name} == {"running_mean@rank1", "running_var@rank1"}


def test_many_top_level_keys_share_a_file_and_are_still_read_one_by_one(run_job):
    first, second = completed(run_job(job("flat"))).checkpoints()
    names = [{file.name for file in Path(each.path).glob("[a-z]*.safetensors")} for each in (first, second)]
    assert names == [{"state-0.safetensors", "optimizer-0.safetensors"}, {"state-0.safetensors"}]
    assert second.load()["layers.299.weight"][1].tolist() == [300] * 4
    file = Path(first.path) / "state-0.safetensors"
    assert "tied" not in load_file(file)
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    assert first.load(keys=["tied"])["tied"].tolist() == [7] * 4
    with pytest.raises(DamagedError):
        first.load(keys=["layers.299.weight"])


def test_a_loops_facts_come_back_and_are_never_taken_for_ours(run_job):
    assert run_job(job("records")).status()["message"].endswith("saved")
    status = completed(run_job(job("records"))).status()
    assert (status["steps"], status["warnings"], status["facts"].get("precision")) == (2, [], None)
    assert status["facts"].items() >= {"threads": 1, "width": 8, "evals_fit": False, "loop.threads": 99}.items()


@pytest.mark.timeout(120)
def test_a_rewind_goes_on_after_facts_that_json_changes(run_job):
    assert len(completed(run_job(job("rewinds"))).status()["attempts"]) == 2


def test_every_fact_that_outlast_reads_is_known_to_be_ours():
    source = "".join(file.read_text() for file in Path(metadata.__file__).parents[2].rglob("*.py"))
    read = re.findall(r"""facts(?:"\])?(?:\.get\(|\.pop\(|\[)["'](\w+)["']""", source)
    assert read and set(read) <= metadata.RESERVED_NAMES


def test_shard_gives_each_item_once_an_epoch_across_a_change_of_ranks(run_job):
    assert "half way" in run_job(job("items", ranks=2)).status()["message"]
    rows = completed(run_job(job("items", ranks=3))).metrics()
    taken = [int(n) for row in rows for n in row["taken"].split()]
    assert sorted(taken[:12]) == sorted(taken[12:]) == list(range(12))
    assert taken[:12] != taken[12:]


def test_a_rank_may_have_one_item_fewer(run_job):
    assert len(list(completed(run_job(job("uneven", ranks=2))).metrics())) == 4


def test_folders_are_moved_kept_uploaded_or_only_recorded_as_asked(run_job, tmp_path):
    settings = job("folders", ranks=2, base=str(base := tmp_path / "own"))
    run = run_job(settings, "checkpoint.keep_last=4")
    assert [checkpoint.path for checkpoint in run.checkpoints()][:2] == [str(base / "0-1"), "vault://0/2"]
    assert [checkpoint.step for checkpoint in completed(run_job(settings)).checkpoints()] == [3, 4]
    assert sorted(path.name for path in base.iterdir()) == ["0-1", "0-3", "1-1", "1-3"]


def test_ranks_may_share_a_folder_and_each_file_is_stored_once(run_job, tmp_path):
    settings = job("shared_folders", ranks=3, base=str(base := tmp_path / "own"))
    run = run_job(settings, "checkpoint.keep_last=4")
    assert run.status()["message"].endswith("saved")
    for checkpoint in run.checkpoints()[:3]:
        stored = [(file.name, file.read_text()) for file in sorted(Path(checkpoint.path).glob("folder-*/*"))]
        assert stored == [(rank, str(checkpoint.step)) for rank in "012"]
    assert sorted(path.name for path in base.rglob("*")) == ["0", "1", "2", "kept"]
    completed(run_job(settings))
    assert sorted(path.name for path in base.iterdir()) == ["kept", "target-a", "target-b"]


def test_killed_attempts_leave_no_checkpoint_in_the_temporary_folder(run_job, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    settings = job("killed_with_copies", base=str(tmp_path / "out"))
    run = completed(run_job(settings, f"compute.env.TMPDIR={temporary}", "compute.max_failures=2"))
    assert len(run.status()["attempts"]) == 3 and not list(temporary.glob("outlast*"))


def test_a_report_asks_for_an_eval_with_parameters_and_rank_0_may_save_alone(run_job):
    evals = {"times": {"type": "python", "function": f"{LOOPS}:times", "params": {"by": 1}}}
    run = completed(run_job(job("asks_for_evals", ranks=2) | {"evals": evals}))
    assert [(result["step"], result["metrics"]) for result in run.status()["evals"]] == [(1, {"x": 20}), (2, {"x": 5})]


@pytest.mark.parametrize(
    ("mistake", "ranks", "status", "words"),
    [
        ("object", 1, 2, "extra.1.file is a object, which cannot be saved"),
        ("vector", 1, 2, "per_token has shape [3]"),
        ("backwards", 1, 2, "Step 1 was reported after step 2"),
        ("uncounted", 1, 2, "checkpoint.every is 5tokens, which the loop does not count"),
        ("steps", 2, 2, "Ranks disagree on the step: one is at 1 and another at 2"),
        ("trees", 2, 2, "outlast.PerRank"),
        ("silent", 2, 1, "Rank 1 did not reach step 1 within 3 s"),
        ("barrier", 2, 1, "Rank 1 did not reach the barrier"),
        ("upload", 1, 1, "the vault is locked"),
    ],
)
def test_a_mistake_in_the_loop_is_named(mistake, ranks, status, words, run_job, tmp_path):
    settings = job("mistaken", ranks, mistake=mistake, base=str(tmp_path))
    run = run_job(settings, "compute.hang_timeout=3s", "checkpoint.every=5tokens")
    assert words in run.status()["message"] and run.exit_status == status
    assert run.status()["attempts"][0]["step"] < 9000


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\nimport no_such_module\n", r"mine\.py:2: ModuleNotFoundError"),
        ("def other(ctx): ...\n", "no function named main"),
        (None, r"mine\.py does not exist"),
    ],
)
def test_an_entrypoint_that_cannot_be_imported_is_refused_before_the_run_exists(source, words, run_job, tmp_path):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=words):
        run_job({"entrypoint": f"{tmp_path}/mine.py:main"})
    assert not (tmp_path / "run").exists()
