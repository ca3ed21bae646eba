"""transformers' Trainer under outlast: a tiny GPT-2 learns to count."""

import tempfile

from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import outlast


def main(ctx: outlast.Context) -> None:
    set_seed(0)
    config = GPT2Config(vocab_size=100, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    rows = [{"input_ids": ids, "labels": ids} for ids in (list(range(start, start + 16)) for start in range(80))]
    with tempfile.TemporaryDirectory() as scratch:
        args = TrainingArguments(
            output_dir=scratch,
            max_steps=ctx.params["steps"],
            learning_rate=ctx.params["lr"],
            warmup_steps=5,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            use_cpu=ctx.device.type == "cpu",
            save_strategy="no",  # outlast does the saving
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
        )
        trainer = Trainer(model=GPT2LMHeadModel(config), args=args, train_dataset=rows)
        outlast.TrainerCallback(ctx).train(trainer)
