import tracemalloc
from pathlib import Path

import pytest

from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.job.identity import differences, identity, work_keys
from outlast.job.loader import read_job, validate_job
from outlast.job.reference import reference
from outlast.job.settings.job import Job

JOB = "model:\n  pretrained: org/model\ndata:\n  train: rows.jsonl\ntrain:\n  lr: 2e-5\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs").mkdir()

    def read(text, *overrides):
        Path("jobs/first.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_job("jobs/first.yaml", overrides)

    return read


def test_a_model_and_a_file_are_enough(read):
    job = read(JOB)
    assert (job.name, job.model.pretrained, job.train.lr) == ("first", "org/model", 2e-5)
    assert (job.evals["val"].type, job.exports["model"].format) == ("loss", "hf")
    assert Job.model_validate_json(job.model_dump_json()).model_dump() == job.model_dump()


def test_val_stays_beside_other_evals_unless_validation_is_off(read):
    other = "evals.g={type: generate}"
    assert list(read(JOB, other).evals) == ["val", "g"]
    assert list(read(JOB, other, "data.validation=0").evals) == ["g"]


def test_paths_are_relative_to_the_file_and_in_overrides_to_the_working_directory(read, tmp_path):
    job = read(JOB, "data.validation=held out.jsonl", "train.lr=1e-3", "name=a: $(b) #c")
    assert job.data.train[0].path == str(tmp_path / "jobs/rows.jsonl")
    assert job.data.validation == [str(tmp_path / "held out.jsonl")]
    assert (job.train.lr, job.name) == (0.001, "a: $(b) #c")


def test_a_file_as_windows_saves_it_is_the_same_job(read):
    assert read(b"\xef\xbb\xbf" + JOB.replace("\n", "\r\n").encode()).model_dump() == read(JOB).model_dump()


BOMB = "params:\n  a0: &a0 [1]\n" + "".join(f"  a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("  learning_rat: 1\n", r"first.yaml:7: unknown key train.learning_rat. Did you mean train.lr\?"),
        ("  lr: 3e-5\n", r"first.yaml:7: found duplicate key .lr."),
        ("  duration: 500\n", r"first.yaml:7: train.duration: 500 is not a number with a unit"),
        ("  batch_size: many\n", r"first.yaml:7: train.batch_size: input should be a valid integer"),
        ("\tseed: 1\n", r"first.yaml:7: .*spaces, not tabs"),
        ("evals:\n  a: {type: icl}\n", r"first.yaml:8: evals.a.* (dataset_uri|icl_task_type|tasks)"),
        ("best: {metric: vol/loss}\n", r"first.yaml:7: best.metric: .*evals: val"),
        ("budget: {time: 2epochs}\n", r"first.yaml:7: budget.time: 2epochs is not a time"),
        ("name: ../up\n", r"first.yaml:7: name: .*--dir"),
        ("name: {{x}}\n", r"first.yaml:7: a key must be text"),
        ("workdir: s3://me:hunter22@b/x\n", r"first.yaml:7: workdir: a URL must not hold credentials"),
        ("params: &a {b: *a}\n", "over the limit"),
        (BOMB, "over the limit"),
        ("params: " + "[" * 5000, "over the limit of 40 levels"),
        ("#" * 300_000, "over the limit of 256 KiB"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_named_with_its_line(read, addition, message):
    with pytest.raises(InputError, match=message):
        read(JOB + addition)


LONG = "k" * 100_000
ONES = "[" + "1," * 200 + "]"
WIDE = "{" + ",".join(f"k{n}: 1" for n in range(300)) + "}"


def shared(levels):
    return [shared(levels - 1)] * 10 if levels else "leaf"


def holding_itself():
    tree = {}
    return tree.setdefault("a", tree)


@pytest.mark.parametrize(
    ("params", "overrides"),
    [
        pytest.param(f"  s: &s {LONG}\n  l: [{'*s,' * 200}]", [], id="aliases of a long text"),
        pytest.param(f"  ? {LONG}\n  : {ONES}", [], id="a long key over many values"),
        pytest.param(f"  s: &s {LONG}\n  l: [{'{*s : 1},' * 200}]", [], id="an alias as a key"),
        pytest.param(f"  s: &s {{a: {LONG}}}\n  l: [{'{<<: *s},' * 200}]", [], id="merge keys"),
        pytest.param(f"  s: &s {WIDE}\n  l: {{<<: [{'*s,' * 300}]}}", [], id="one merge of many"),
        pytest.param(f"  s: &s [{'*s,' * 1500}]", [], id="a wide list within itself"),
        pytest.param("  a: 1", [f"params.{LONG}={ONES}"], id="an override's key"),
        pytest.param("  a: 1", [f"params.a=[&s {LONG}{', *s' * 200}]"], id="an override's aliases"),
        pytest.param("  a: 1", [f"params.a{n}=[&s {LONG[:20000]}{', *s' * 300}]" for n in range(20)], id="overrides"),
        pytest.param("  a: 1", [f"params{'.a' * 50_000}=1"], id="a deep override"),
        pytest.param({"a": shared(12)}, [], id="a dict of shared lists"),
        pytest.param({"a": (LONG,) * 45_000}, [], id="a dict of shared texts"),
        pytest.param({LONG: [1] * 45_000}, [], id="a dict with a long key"),
        pytest.param(holding_itself(), [], id="a dict within itself"),
    ],
)
def test_settings_that_expand_past_the_limit_are_refused(read, params, overrides):
    with pytest.raises(InputError, match="over the limit") as raised:
        if isinstance(params, str):
            read(f"{JOB}params:\n{params}\n", *overrides)
        else:
            read_job({"entrypoint": "loop.py:main", "params": params})
    assert len(str(raised.value)) < 500


def test_the_refusal_comes_before_anything_is_expanded(read):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over the limit"):
            read(f"{JOB}params:\n  s: &s [{'1,' * 100}]\n  ? {LONG[:10_000]}\n  : [{'*s,' * 400}]\n")
        assert tracemalloc.get_traced_memory()[1] < 20e6  # of 400 MB
    finally:
        tracemalloc.stop()


def test_a_list_of_aliases_as_a_key_is_refused_unread(read):
    with pytest.raises(InputError, match="a key must be text"):
        read(JOB + BOMB + "? *a11\n: 1\n")


def test_a_job_that_arrives_as_json_has_the_same_limit():
    with pytest.raises(InputError, match="over the limit of 8,000,000 characters"):
        validate_job({"entrypoint": "loop.py:main", "params": {"k" * 60_000: [1] * 20_000}}, {})


def test_aliases_and_merge_keys_within_the_limit_work(read):
    job = read(JOB + "params:\n  a: &a {x: 1, y: [2]}\n  b: {<<: *a, x: 3}\n  c: *a\n")
    assert job.params == {"a": {"x": 1, "y": [2]}, "b": {"x": 3, "y": [2]}, "c": {"x": 1, "y": [2]}}


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("500steps", 500, "steps"),
        ("1.5 epochs", 1.5, "epochs"),
        ("1e5examples", 1e5, "examples"),
        ("3e8tokens", 3e8, "tokens"),
        ("1h30m", 5400, "seconds"),
        ("45min", 2700, "seconds"),
        ("7%", 0.07, "share"),
    ],
)
def test_durations_are_read_and_written_back(text, amount, unit):
    assert Duration.parse(text) == Duration(amount, unit) == Duration.parse(str(Duration(amount, unit)))


def test_a_share_fires_exactly_on_its_steps():
    tenth = Duration.parse("10%")
    assert [step for step in range(1, 31) if tenth.crossed((step - 1) / 30, step / 30)] == list(range(3, 31, 3))


def test_identity_follows_content_and_training_settings_but_not_places_or_cadences(read):
    def changes(*overrides, content="a"):
        return differences(
            identity(read(JOB), {"data.train": "a"}), identity(read(JOB, *overrides), {"data.train": content})
        )

    assert not changes("data.train=moved.jsonl", "checkpoint.every=1steps", "budget.time=1h", "compute.ranks=2")
    assert list(changes("train.lr=1", content="b")) == ["train.lr", "the content of data.train"]


def test_a_result_stands_until_its_own_settings_or_files_change(read):
    key = work_keys(read(JOB), {})["eval/val"]
    assert work_keys(read(JOB, "evals.val.every=1steps", "evals.val.batch_size=3"), {})["eval/val"] == key
    assert work_keys(read(JOB, "evals.val.limit=3"), {})["eval/val"] != key
    assert work_keys(read(JOB), {"val": "other rows"})["eval/val"] != key


def test_the_settings_page_is_up_to_date():
    assert (Path(__file__).parents[2] / "docs/reference/settings.md").read_text() == reference(), "run `make docs`"
    assert "| None" not in reference(), "every setting needs a description"
