"""transformers' `Trainer` under outlast: reporting its steps, saving it, and resuming it."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from outlast.context import Checkpoint, Context
from outlast.context.checkpoint import rank_parts
from outlast.context.context import stepper_of
from outlast.errors import InputError
from outlast.integrations.trainer_exactness import inexact_resume_reasons
from outlast.integrations.trainer_files import FILES_KEY, small_files, starting_model_of, tokenizer_of
from outlast.integrations.trainer_frozen import require_frozen_as_stored
from outlast.integrations.trainer_models import check_evals_and_exports
from outlast.runs.journal.metadata import RunMetadata
from outlast.storage.records import Json
from outlast.system import scratch
from outlast.text import counted


class TrainerCallback(transformers.TrainerCallback):
    """Reports each step of a `Trainer`, and saves it when a checkpoint is due.

    Call `TrainerCallback(ctx).train(trainer)` in place of `trainer.train()`.

    A step is reported when the next begins, or training ends. Only then has `Trainer` evaluated it, and decided
    whether it is the last.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._trainer: Trainer = None
        self._unreported_metrics: dict[str, float] = {}
        self._saved_step = ctx.checkpoint.step if ctx.checkpoint else 0
        self._epochs_begun = 0
        self._model_files: dict[str, Tensor] = {}

    def train(self, trainer: Trainer) -> None:
        """Run `trainer` to its end, from the run's checkpoint if it has one."""
        self._trainer = trainer
        trainer.add_callback(self)
        self._check_frozen_weights()
        try:
            if self._ctx.checkpoint:
                self._resume(self._ctx.checkpoint)
            else:
                trainer.train()
        except Exception:
            # The last whole step is still reported, but only on one rank: others might be waiting elsewhere.
            if self._unreported_metrics and self._ctx.world_size == 1:
                self._report(trainer.state, last=False)
            raise

    def _check_frozen_weights(self) -> None:
        """Check the frozen weights, if evals or exports will read them from files, before FSDP shards them."""
        job = stepper_of(self._ctx).job
        starting_model = starting_model_of(self._trainer)
        if starting_model and (job.model_evals or job.exports) and self._ctx.rank == 0:
            with self._ctx.waiting(), torch.random.fork_rng(devices=[]):
                require_frozen_as_stored(self._trainer, starting_model)

    def _resume(self, checkpoint: Checkpoint) -> None:
        """Train on from `checkpoint`, or only load its weights if training had ended there."""
        trainer = self._trainer
        trainer_state = checkpoint.load(keys=["trainer"])["trainer"]
        if _has_ended(json.loads(trainer_state)) and not checkpoint.branched:
            # Trainer takes one more step when it is resumed at its last, and forgets that it had stopped early.
            checkpoint.load({"model": self._weights()})
            return
        if not checkpoint.branched:
            self._require_same_rows_per_step(checkpoint)
        # Trainer finds its place in the data only from a folder, and wants the rest of its state there as pickles.
        # So the folder holds the step and no weights, and `on_train_begin` loads everything else.
        # Of a model that lacks weights, Trainer asks for an attribute that a plain module does not have.
        trainer.model._keys_to_ignore_on_save = getattr(trainer.model, "_keys_to_ignore_on_save", None)
        trainer_log = logging.getLogger("transformers.trainer")
        with scratch.temporary_folder() as folder:
            Path(folder, "trainer_state.json").write_text(trainer_state)
            save_file({}, Path(folder, "model.safetensors"))
            trainer_log.addFilter(_is_not_about_missing_weights)
            try:
                trainer.train(resume_from_checkpoint=str(folder))
            finally:
                trainer_log.removeFilter(_is_not_about_missing_weights)

    def _require_same_rows_per_step(self, checkpoint: Checkpoint) -> None:
        """Raise InputError if a new number of ranks would move `Trainer`'s place in the data, which is a step."""
        saved_ranks = len(rank_parts(checkpoint))
        saved_rows = RunMetadata.load(stepper_of(self._ctx).task.facts).trainers_rows_per_step
        if saved_ranks == self._ctx.world_size or saved_rows == _rows_per_step(self._trainer.args):
            return
        fix = f"Continue with compute.ranks={saved_ranks}"
        if saved_rows:
            fix += f", or set gradient_accumulation_steps so that a step has {saved_rows} rows over all ranks as before"
        raise InputError(
            f"This Trainer was saved on {counted(saved_ranks, 'rank')} and now has {self._ctx.world_size}, so it would "
            f"skip or repeat rows. {fix}.",
            "compute.ranks",
        )

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        train_dataloader: object = None,
        **_: object,
    ) -> None:
        """Load the run's checkpoint, now that `Trainer` has made its optimizer, and say that set-up is over."""
        if self._trainer is None:
            raise ValueError("call outlast.TrainerCallback(ctx).train(trainer) in place of trainer.train()")
        for reason in inexact_resume_reasons(self._trainer, train_dataloader):
            self._warn_of_inexact_resume(reason)
        if self._ctx.checkpoint:
            self._load(self._ctx.checkpoint, state)
        reporter = stepper_of(self._ctx).reporter
        reporter.facts = reporter.facts | {"trainers_rows_per_step": _rows_per_step(args)}
        self._describe_model()
        self._ctx.start(state.max_steps)

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        """Seed the global generators by the epoch, alike on all ranks, so that a resumed epoch has the same order."""
        self._epochs_begun += 1
        _seed_from(args.seed, int(state.epoch or 0))

    def on_step_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        train_dataloader: object = None,
        **_: object,
    ) -> None:
        """Report the step before this one, and seed the global generators by the step and the rank."""
        if self._unreported_metrics:
            self._report(state, last=False)
        if self._epochs_begun > 1 and not has_length(train_dataloader):
            self._warn_of_inexact_resume(
                "Trainer cannot find its place in a dataset with no length once it has begun a second pass"
            )
        # Trainer draws random numbers while it skips batches and while it evaluates. Dropout must not depend on either.
        _seed_from(args.seed, state.global_step, self._ctx.rank + 1)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Have `Trainer` log every step, because `on_log` is where its metrics come from."""
        control.should_log = True

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        """Tell the watchdog that the rank is alive, so that a long evaluation is not taken for a hang."""
        stepper_of(self._ctx).watchdog.beat += 1

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        """Keep a step's metrics until the step is reported. The closing summary marks the end of training."""
        if "loss" in logs:
            for name, value in logs.items():
                self._unreported_metrics["lr" if name == "learning_rate" else name] = value
        # The closing summary comes before `load_best_model_at_end` replaces the last step's weights.
        elif "train_runtime" in logs and "total_flos" in logs:
            self.on_train_end(args, state, control)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Report and save the last step, unless it is saved already."""
        if state.global_step > self._saved_step:
            self._report(state, last=True)

    def _load(self, checkpoint: Checkpoint, state: TrainerState) -> None:
        """Load the weights, the optimizer, the scheduler, the loss scaler and the callbacks' state."""
        saved = checkpoint.load(self._checkpoint_state())
        for name, part in self._scheduler_and_scaler().items():
            part.load_state_dict(saved[name])
        if not checkpoint.branched:
            self._restore_callbacks(state.stateful_callbacks)
        if len(rank_parts(checkpoint)) != self._ctx.world_size:
            self._warn_of_inexact_resume("the number of ranks has changed")

    def _describe_model(self) -> None:
        """Record what the model is, for the built-in evals and exports, and check those before the first step."""
        stepper = stepper_of(self._ctx)
        starting_model = starting_model_of(self._trainer)
        tokenizer = tokenizer_of(self._trainer)
        has_evals_or_exports = bool(stepper.job.model_evals or stepper.job.exports)
        if starting_model is None or tokenizer is None:
            if has_evals_or_exports:
                fix = "Give Trainer a transformers or peft model, and its tokenizer as processing_class."
                raise InputError(f"Built-in evals and exports need to know the model. {fix}", "entrypoint")
            return
        converses = bool(tokenizer.chat_template or stepper.job.data.chat_template)
        stepper.reporter.facts = stepper.reporter.facts | {"trainers_start": starting_model, "converses": converses}
        self._model_files = small_files(self._trainer)
        if has_evals_or_exports and self._ctx.rank == 0:
            with self._ctx.waiting(), torch.random.fork_rng(devices=[]):
                for warning in check_evals_and_exports(stepper.job, self._model_files):
                    stepper.warn(warning)

    def _report(self, state: TrainerState, last: bool) -> None:
        """Report the metrics of the step that `Trainer` has finished, with a checkpoint if one is due."""
        step = state.global_step
        metrics = self._unreported_metrics
        self._unreported_metrics = {}
        is_due = self._ctx.checkpoint_due(step, last=last, epochs=state.epoch)
        self._ctx.report(step, metrics, checkpoint=self._checkpoint_state(has_ended=last) if is_due else None)
        if is_due:
            self._saved_step = step

    def _warn_of_inexact_resume(self, reason: str) -> None:
        stepper_of(self._ctx).warn(f"A resume of this Trainer may not be exact: {reason}.")

    def _checkpoint_state(self, has_ended: bool = False) -> dict[str, object]:
        """Return the tree of state that a checkpoint saves, and is loaded into."""
        trainer = self._trainer
        # A new TrainerState turns callbacks into the form in which Trainer saves them.
        callbacks = [*self._stateful_callbacks(), TrainerControl(should_training_stop=has_ended)]
        callback_states = TrainerState(stateful_callbacks=callbacks).stateful_callbacks
        trainer_state = asdict(replace(trainer.state, log_history=[], stateful_callbacks=callback_states))
        state = {
            "model": self._weights(),
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "trainer": json.dumps(trainer_state, default=lambda number: number.tolist()),
        }
        for name, part in self._scheduler_and_scaler().items():
            state[name] = part.state_dict()
        if self._model_files:
            state[FILES_KEY] = self._model_files
        return state

    def _stateful_callbacks(self) -> list[ExportableState]:
        callbacks = self._trainer.callback_handler.callbacks
        return [callback for callback in callbacks if isinstance(callback, ExportableState)]

    def _restore_callbacks(self, saved: Json) -> None:
        """Put the saved state, such as early stopping's count, back into the user's own callback objects.

        `Trainer` restores such state only if asked to, and then in new objects. `saved` has a state for each class of
        callback, or a list of states if there are several callbacks of that class.
        """
        unused = {name: list(states) if isinstance(states, list) else [states] for name, states in saved.items()}
        for callback in self._stateful_callbacks():
            if states := unused.get(type(callback).__name__):
                for name, value in states.pop(0).get("attributes", {}).items():
                    setattr(callback, name, value)

    def _weights(self) -> dict[str, Tensor]:
        """Return the model's trained weights, with tied weights once, and its persistent buffers."""
        model = self._trainer.model
        persistent = model.state_dict()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad} | buffers

    def _scheduler_and_scaler(self) -> dict[str, Any]:
        """Return the learning rate scheduler and the fp16 loss scaler by name, if the trainer has them."""
        parts = {"scheduler": self._trainer.lr_scheduler, "scaler": self._trainer.accelerator.scaler}
        return {name: part for name, part in parts.items() if part is not None}


def _has_ended(trainer_state: Json) -> bool:
    """Return whether a saved `TrainerState` is at its last step, or was stopped early by a callback."""
    control = trainer_state["stateful_callbacks"].get("TrainerControl", {}).get("args", {})
    return bool(trainer_state["global_step"] >= trainer_state["max_steps"] or control.get("should_training_stop"))


def _rows_per_step(args: TrainingArguments) -> int:
    """Return how many rows all ranks together train on in one step."""
    batches = 1 if args.accelerator_config.split_batches else args.world_size
    return int(args.train_batch_size * batches * args.gradient_accumulation_steps)


def _seed_from(*numbers: int) -> None:
    """Seed the global generators of Python, numpy and torch with a hash of `numbers`."""
    transformers.set_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def _is_not_about_missing_weights(record: logging.LogRecord) -> bool:
    return "missing keys in the checkpoint" not in record.getMessage()
