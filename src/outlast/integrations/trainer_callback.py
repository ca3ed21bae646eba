"""transformers' `Trainer` under outlast."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from outlast.context import Context
from outlast.context.checkpoint import rank_parts
from outlast.context.context import stepper_of
from outlast.errors import InputError
from outlast.integrations import trainer_exactness, trainer_models
from outlast.integrations.trainer_frozen import require_frozen_as_stored
from outlast.system import scratch


class TrainerCallback(transformers.TrainerCallback):
    """Reports each step of a `Trainer`, and saves it when a checkpoint is due.

    Call `TrainerCallback(ctx).train(trainer)` in place of `trainer.train()`.

    A step is reported when the next begins, or training ends. Only then has `Trainer` evaluated it, and decided
    whether it is the last.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._trainer: Any = None
        self._unreported: dict[str, Any] = {}
        self._saved_step = ctx.checkpoint.step if ctx.checkpoint else 0
        self._epochs_begun = 0
        self._model_files: dict[str, Any] = {}

    def train(self, trainer: Any) -> None:
        """Run `trainer` to its end, from the run's checkpoint if it has one."""
        self._trainer = trainer
        trainer.add_callback(self)
        try:
            self._continue(trainer)
        except Exception:
            # The error lies after a whole step. Among several ranks, the others may be waiting elsewhere.
            if self._unreported and self._ctx.world_size == 1:
                self._report(trainer.state, last=False)
            raise

    def _continue(self, trainer: Any) -> None:
        checkpoint = self._ctx.checkpoint
        if not checkpoint:
            trainer.train()
            return
        saved = checkpoint.load(keys=["trainer"])["trainer"]
        if _has_ended(json.loads(saved)) and not checkpoint.branched:
            # Trainer takes one more step when it is resumed at its last, and forgets that it had stopped early.
            checkpoint.load({"model": self._weights()})
            return
        # Trainer finds its place in the data only from a folder, and wants the rest of its state there as pickles.
        # So the folder holds the step and no weights, and `on_train_begin` loads everything else.
        # Of a model that lacks weights, Trainer asks for an attribute that a plain module does not have.
        trainer.model._keys_to_ignore_on_save = getattr(trainer.model, "_keys_to_ignore_on_save", None)
        log = logging.getLogger("transformers.trainer")
        with scratch.temporary_folder() as folder:
            Path(folder, "trainer_state.json").write_text(saved)
            save_file({}, Path(folder, "model.safetensors"))
            log.addFilter(_not_about_missing_weights)
            try:
                trainer.train(resume_from_checkpoint=str(folder))
            finally:
                log.removeFilter(_not_about_missing_weights)

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if self._trainer is None:
            raise ValueError("call outlast.TrainerCallback(ctx).train(trainer) in place of trainer.train()")
        for reason in trainer_exactness.reasons(self._trainer, train_dataloader):
            self._warn(reason)
        if checkpoint := self._ctx.checkpoint:
            saved = checkpoint.load(self._state())
            for name, part in self._small_parts().items():
                part.load_state_dict(saved[name])
            if not checkpoint.branched:
                self._restore_callbacks(state.stateful_callbacks)
            if len(rank_parts(checkpoint)) != self._ctx.world_size:
                self._warn("the number of ranks has changed, and with it the batch size and the place in the data")
        self._describe_model()
        self._ctx.start(state.max_steps)

    def _describe_model(self) -> None:
        """For the built-in evals and exports, whose mistakes are then found before the first step."""
        stepper, start = stepper_of(self._ctx), trainer_models.start_of(self._trainer)
        is_needed = stepper.job.model_evals or stepper.job.exports
        if start is None and is_needed:
            fix = "Give Trainer a transformers or peft model, and its tokenizer as processing_class."
            raise InputError(f"Built-in evals and exports need to know the model. {fix}", "entrypoint")
        if start is None:
            return
        converses = bool(trainer_models.tokenizer_of(self._trainer).chat_template or stepper.job.data.chat_template)
        stepper.reporter.facts = stepper.reporter.facts | {"trainers_start": start, "converses": converses}
        self._model_files = {trainer_models.FILES: trainer_models.small_files(self._trainer)}
        if is_needed and self._ctx.rank == 0:
            with self._ctx.waiting(), torch.random.fork_rng(devices=[]):
                require_frozen_as_stored(self._trainer, start)
                for warning in trainer_models.check(stepper.job, self._model_files[trainer_models.FILES]):
                    stepper.warn(warning)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epochs_begun += 1
        _seed(args.seed, int(state.epoch or 0))

    def on_step_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if self._unreported:
            self._report(state, last=False)
        if self._epochs_begun > 1 and not has_length(train_dataloader):
            self._warn("Trainer cannot find its place in a dataset with no length once it has begun a second pass")
        # Trainer draws random numbers while it skips batches and while it evaluates. Dropout must not depend on either.
        _seed(args.seed, state.global_step, self._ctx.rank + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log = True

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        stepper_of(self._ctx).watchdog.beat += 1  # a long evaluation is no hang

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            self._unreported |= {"lr" if name == "learning_rate" else name: value for name, value in logs.items()}
        # The closing summary comes before `load_best_model_at_end` replaces the last step's weights.
        elif "train_runtime" in logs and "total_flos" in logs:
            self.on_train_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step > self._saved_step:
            self._report(state, last=True)

    def _report(self, state: Any, last: bool) -> None:
        step, metrics, self._unreported = state.global_step, self._unreported, {}
        due = self._ctx.checkpoint_due(step, last=last, epochs=state.epoch)
        self._ctx.report(step, metrics, checkpoint=self._state(last) if due else None)
        if due:
            self._saved_step = step

    def _warn(self, reason: str) -> None:
        stepper_of(self._ctx).warn(f"A resume of this Trainer may not be exact: {reason}.")

    def _state(self, ended: bool = False) -> dict[str, Any]:
        trainer = self._trainer
        # In the form in which Trainer saves them.
        callbacks = [*self._exportable(), transformers.TrainerControl(should_training_stop=ended)]
        current = transformers.TrainerState(stateful_callbacks=callbacks).stateful_callbacks
        progress = asdict(replace(trainer.state, log_history=[], stateful_callbacks=current))
        return {
            "model": self._weights(),
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "trainer": json.dumps(progress, default=lambda number: number.tolist()),
            **{name: part.state_dict() for name, part in self._small_parts().items()},
            **self._model_files,
        }

    def _exportable(self) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]

    def _restore_callbacks(self, saved: dict[str, Any]) -> None:
        """Such as early stopping's count, which Trainer restores only if asked to, and then in new objects."""
        waiting = {name: list(states) if isinstance(states, list) else [states] for name, states in saved.items()}
        for callback in self._exportable():
            if states := waiting.get(type(callback).__name__):
                for name, value in states.pop(0).get("attributes", {}).items():
                    setattr(callback, name, value)

    def _weights(self) -> dict[str, Any]:
        """Trained weights, with tied ones once, and buffers."""
        model = self._trainer.model
        persistent = model.state_dict()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad} | buffers

    def _small_parts(self) -> dict[str, Any]:
        parts = {"scheduler": self._trainer.lr_scheduler, "scaler": self._trainer.accelerator.scaler}
        return {name: part for name, part in parts.items() if part is not None}


def _has_ended(state: dict[str, Any]) -> bool:
    control = state["stateful_callbacks"].get("TrainerControl", {}).get("args", {})
    return bool(state["global_step"] >= state["max_steps"] or control.get("should_training_stop"))


def _seed(*counts: int) -> None:
    transformers.set_seed(int(np.random.SeedSequence(counts).generate_state(1)[0]))


def _not_about_missing_weights(record: logging.LogRecord) -> bool:
    return "missing keys in the checkpoint" not in record.getMessage()
