import pytest

from outlast.errors import InputError
from outlast.job.directions import usual_mode, with_direction
from outlast.job.loader import read_job
from outlast.job.recorded import as_continued, as_recorded


@pytest.mark.parametrize(
    ("mode", "metrics"),
    [
        ("max", "copa/0-shot/accuracy h/piqa/acc_norm g/exact_match eval_f1 valAcc top5_acc reward rougeL pass@4"),
        ("min", "val/loss acc/loss word_perplexity reward_loss bits_per_byte error_rate val/reward_rejected wer"),
        (None, "score accuracy/other access_time item lr"),
    ],
)
def test_a_metrics_name_tells_its_direction(mode, metrics):
    assert {metric: usual_mode(metric) for metric in metrics.split()} == dict.fromkeys(metrics.split(), mode)


def test_a_direction_that_nothing_tells_is_asked_for_and_not_guessed():
    job = read_job({"entrypoint": "loop.py:main", "best": {"metric": "quality"}})
    with pytest.raises(InputError, match=r"Set best\.mode to min or max"):
        with_direction(job, {})
    assert with_direction(job, {"quality": "max"})[0].best.mode == "max"
    began = job.changed(best={"mode": "min"}).model_dump(mode="json")
    assert with_direction(as_continued(job, began), {})[0].best.mode == "min"


def test_a_stored_run_keeps_its_mode_and_a_length_that_it_chose():
    job = read_job({"model": {"pretrained": "any"}, "data": {"train": "any"}, "best": {"metric": "val/accuracy"}})
    stored = job.changed(best={"mode": "min"}, data={"seq_len": 3000, "window": 2048}).model_dump(mode="json")
    continued = as_continued(job, stored)
    assert (continued.best.mode, continued.data.seq_len, continued.data.window) == ("min", 3000, 2048)
    assert as_recorded(job, stored).data.seq_len is None
    assert as_continued(job.changed(data={"seq_len": 9}), stored).data.seq_len == 9
    assert as_recorded(job.changed(best={"mode": "max"}), stored).best.mode == "max"
    assert as_recorded(job.changed(best={"metric": "val/loss"}), stored).best.mode is None
