"""Entrypoints for the tests beside this file."""

from pathlib import Path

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
            if "ranks" in how and (ctx.attempt, state.global_step) == (1, 4):
                raise outlast.OutlastError("interrupted")
            if how == "patience" and (ctx.attempt, state.global_step) == (1, 4):
                raise outlast.OutlastError("interrupted")

    # The validation loss rises from the first evaluation on.
    judged = {"metric_for_best_model": "loss", "eval_strategy": "steps", "eval_steps": 2}
    accumulated = int(Path(out).with_name("accumulated").read_text()) if "ranks" in how else 1
    trainer = {
        "patience": lambda: make(out, rows(), [Interrupt(), transformers.EarlyStoppingCallback(2)], **judged),
        "epoch": lambda: make(
            out, rows(), [transformers.EarlyStoppingCallback()], **judged | {"eval_strategy": "epoch"}
        ),
        "within a step": lambda: make(out, rows(), [Interrupt()], gradient_accumulation_steps=2),
        "any ranks": lambda: make(out, rows() * 4, [Interrupt()], max_steps=6, gradient_accumulation_steps=accumulated),
        "exhausted": lambda: make(out, Once(rows()), accelerator_config={"dispatch_batches": False}),
        "second pass": lambda: make(out, Again(rows()), max_steps=7, ignore_data_skip=True),
    }[how]()
    outlast.TrainerCallback(ctx).train(trainer)
    if "ranks" in how:
        return
    assert trainer.model.weight.equal(ctx.checkpoints()[-1].load()["model"]["weight"])
    if how == "patience" and ctx.attempt == 2:
        raise outlast.OutlastError("after training")


def tune(ctx):
    """TRL on a saved model. It leaves the model that it trained in `out`, as its own libraries save it."""
    import datasets
    import peft
    import trl

    how, out, start = (ctx.params[key] for key in ("how", "out", "start"))
    model = transformers.AutoModelForCausalLM.from_pretrained(start)
    if how == "scratch":
        model = transformers.AutoModelForCausalLM.from_config(model.config)
        model.name_or_path = model.config.name_or_path = ""
    if "edited" in how:
        model.model.layers[0].self_attn.q_proj.weight.data[0, 0] += 0.01
    model.to(torch.bfloat16 if "rounded" in how else torch.float32).float()
    model.model.embed_tokens.requires_grad_(how != "frozen")
    more = {"modules_to_save": ["lm_head"]} if how == "lora with a head" else {}
    settings = {"max_steps": 4, "learning_rate": 0.003, "per_device_train_batch_size": 2, "bf16": False}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(out, use_cpu=True, save_strategy="no", disable_tqdm=True, loss_type="nll", **settings),
        train_dataset=datasets.Dataset.from_list([{"text": f"red fox {n}"} for n in range(12)]),
        processing_class=transformers.AutoTokenizer.from_pretrained(start),
        peft_config=peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **more) if "lora" in how else None,
    )
    outlast.TrainerCallback(ctx).train(trainer)
    (trainer.model.merge_and_unload() if "lora" in how else trainer.model).save_pretrained(out)
