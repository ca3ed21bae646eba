"""How a starter job trains a small model on labels, where that differs from the defaults."""

from outlast.api.init.draft import Draft, Setting

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FEW_EXAMPLES = 1000


def classifier_settings(model: object, examples: int) -> Draft:
    """Return the settings for labels. They were tuned on the two small models, so any other keeps the defaults."""
    if model not in (SMALL_MODEL, SMALLEST_MODEL):
        return {}
    draft = {
        "model.lora": Setting({"rank": 16, "alpha": 32}, "trains small adapters; without this line, every weight"),
        "train.lr_multiplier": Setting(2, "twice the usual learning rate, for labels"),
    }
    if examples < _FEW_EXAMPLES:
        draft["train.duration"] = Setting("4epochs")
        draft["train.batch_size"] = Setting(8 if examples >= 200 else 4)
    return draft
