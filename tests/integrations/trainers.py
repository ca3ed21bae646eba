"""Entrypoints for test_trainer.py."""

import torch
import transformers

import outlast


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x).squeeze(-1) - labels).square().mean()}


class Once(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


class Again(Once):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Stateful(list):
    def load_state_dict(self, state): ...


def rows(label=1.0):
    return [{"x": torch.full((2,), n / 10), "labels": label} for n in range(10)]


def make(output_dir, data, callbacks=(), kind=transformers.Trainer, **settings):
    settings = {"max_steps": 30, "per_device_train_batch_size": 2, "learning_rate": 0.01} | settings
    args = transformers.TrainingArguments(output_dir, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings)
    model = Model(2, 1)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    return kind(model, args, train_dataset=data, eval_dataset=rows(-1.0), callbacks=list(callbacks))


def main(ctx):
    how, out = ctx.params["how"], ctx.params["out"]

    class Interrupt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            control.should_training_stop |= how == "within a step" and state.global_step == 3
            if how == "patience" and (ctx.attempt, state.global_step) == (1, 4):
                raise outlast.OutlastError("interrupted")

    # The validation loss rises from the first evaluation on.
    judged = {"metric_for_best_model": "loss", "eval_strategy": "steps", "eval_steps": 2}
    trainer = {
        "patience": lambda: make(out, rows(), [Interrupt(), transformers.EarlyStoppingCallback(2)], **judged),
        "epoch": lambda: make(
            out, rows(), [transformers.EarlyStoppingCallback()], **judged | {"eval_strategy": "epoch"}
        ),
        "within a step": lambda: make(out, rows(), [Interrupt()], gradient_accumulation_steps=2),
        "exhausted": lambda: make(out, Once(rows()), accelerator_config={"dispatch_batches": False}),
        "second pass": lambda: make(out, Again(rows()), max_steps=7, ignore_data_skip=True),
    }[how]()
    outlast.TrainerCallback(ctx).train(trainer)
    assert trainer.model.weight.equal(ctx.checkpoints()[-1].load()["model"]["weight"])
    if how == "patience" and ctx.attempt == 2:
        raise outlast.OutlastError("after training")
