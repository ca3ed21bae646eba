"""The model and the settings that `init` chooses for labels."""

import pytest

import outlast
from outlast.api.init import training_settings

ROWS = [{"text": f"Ticket number {n} is about this.", "label": ["billing", "bug"][n % 2]} for n in range(300)]


@pytest.mark.slow
@pytest.mark.parametrize(("flops_per_second", "size"), [(1e12, "360M"), (1e10, "135M")])
def test_labels_get_the_larger_model_where_the_machine_can_afford_it(flops_per_second, size, monkeypatch):
    monkeypatch.setattr(training_settings, "peak_flops", lambda *_: flops_per_second)
    job = outlast.init(ROWS, display=outlast.Display())
    assert job["model"] == {"pretrained": f"HuggingFaceTB/SmolLM2-{size}-Instruct", "lora": {"rank": 16, "alpha": 32}}
    assert (job["train"]["lr_multiplier"], job["train"]["batch_size"]) == (2, 8)
