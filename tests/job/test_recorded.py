import pytest

from outlast.job.directions import usual_mode
from outlast.job.reading import read_job
from outlast.job.recorded import as_recorded, upgraded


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


def test_a_stored_run_keeps_its_mode_and_its_rules_for_data():
    job = read_job({"model": {"pretrained": "any"}, "data": {"train": "any"}, "best": {"metric": "val/accuracy"}})
    stored = job.changed(best={"mode": "min"}).model_dump(mode="json")
    del stored["data"]["rules"], stored["model"]["rules"]
    continued = as_recorded(job, upgraded(stored))
    assert (continued.best.mode, continued.data.rules, job.data.rules) == ("min", 1, 3)
    assert (continued.model.rules, job.model.rules) == (1, 2)
    assert as_recorded(job.changed(best={"mode": "max"}), upgraded(stored)).best.mode == "max"
    assert as_recorded(job.changed(best={"metric": "val/loss"}), upgraded(stored)).best.mode is None
