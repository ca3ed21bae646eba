"""transformers' `Trainer` under outlast."""

import json
import logging
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from safetensors.torch import save_file

from outlast.context import Context


class TrainerCallback(transformers.TrainerCallback):
    """Reports each step of a `Trainer`, and saves it when a checkpoint is due.

    Call `TrainerCallback(ctx).train(trainer)` in place of `trainer.train()`.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._trainer: Any = None

    def train(self, trainer: Any) -> None:
        """Run `trainer` to its end, from the run's checkpoint if it has one."""
        self._trainer = trainer
        trainer.add_callback(self)
        checkpoint = self._ctx.checkpoint
        if not checkpoint:
            trainer.train()
            return
        saved = checkpoint.load(keys=["trainer"])["trainer"]
        if checkpoint.step >= json.loads(saved)["max_steps"] and not checkpoint.branched:
            # Trainer takes one more step when it is resumed at its last.
            checkpoint.load({"model": self._weights()})
            return
        # Trainer finds its place in the data only from a folder, and wants the rest of its state there as pickles.
        # So the folder holds the step and no weights, and `on_train_begin` loads everything else.
        log = logging.getLogger("transformers.trainer")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "trainer_state.json").write_text(saved)
            save_file({}, Path(folder, "model.safetensors"))
            log.addFilter(_not_about_missing_weights)
            try:
                trainer.train(resume_from_checkpoint=folder)
            finally:
                log.removeFilter(_not_about_missing_weights)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer is None:
            raise ValueError("call outlast.TrainerCallback(ctx).train(trainer) in place of trainer.train()")
        if self._ctx.checkpoint:
            saved = self._ctx.checkpoint.load(self._state())
            for name, part in self._small_parts().items():
                part.load_state_dict(saved[name])
        self._ctx.start(state.max_steps)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _seed(args.seed, int(state.epoch or 0))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Trainer draws random numbers while it skips batches and while it evaluates. Dropout must not depend on either.
        _seed(args.seed, state.global_step, self._ctx.rank + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        step, last = state.global_step, control.should_training_stop or state.global_step >= state.max_steps
        metrics = {"lr" if name == "learning_rate" else name: value for name, value in logs.items()}
        due = self._ctx.checkpoint_due(step, last=last, epochs=state.epoch)
        self._ctx.report(step, metrics, checkpoint=self._state() if due else None)

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "model": self._weights(),
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "trainer": json.dumps(asdict(trainer.state) | {"log_history": []}),
            **{name: part.state_dict() for name, part in self._small_parts().items()},
        }

    def _weights(self) -> dict[str, Any]:
        """Trained weights, with tied ones once, and buffers."""
        model = self._trainer.model
        persistent = model.state_dict()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad} | buffers

    def _small_parts(self) -> dict[str, Any]:
        parts = {"scheduler": self._trainer.lr_scheduler, "scaler": self._trainer.accelerator.scaler}
        return {name: part for name, part in parts.items() if part is not None}


def _seed(*counts: int) -> None:
    transformers.set_seed(int(np.random.SeedSequence(counts).generate_state(1)[0]))


def _not_about_missing_weights(record: logging.LogRecord) -> bool:
    return "missing keys in the checkpoint" not in record.getMessage()
