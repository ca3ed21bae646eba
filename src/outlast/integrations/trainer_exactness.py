"""Where a resumed `Trainer` cannot repeat an undisturbed one: state that lies outside its checkpoints."""

import sys
from collections.abc import Iterator

from transformers import Trainer

# TRL's callbacks that keep a moving average of the weights.
_AVERAGING_CALLBACKS = {"SyncRefModelCallback", "BEMACallback", "PEFTAdapterEMACallback"}


def inexact_resume_reasons(trainer: Trainer, loader: object) -> Iterator[str]:
    """Yield each reason why `trainer`, with its training data loader, may give other bits after a resume."""
    args = trainer.args
    # TRL's trainers that generate ahead: GRPO, RLOO and distillation.
    if hasattr(trainer, "_buffered_inputs"):
        yield f"{type(trainer).__name__} trains on completions that it generated earlier, and they are not saved"
    if getattr(args, "use_vllm", False):
        yield "vLLM's random state is not saved"
    for callback in trainer.callback_handler.callbacks:
        if _AVERAGING_CALLBACKS & {cls.__name__ for cls in type(callback).__mro__}:
            yield f"the weights that {type(callback).__name__} keeps are not saved"
    if stateful := _find_stateful_part(trainer, loader):
        yield f"the state of {type(stateful).__name__} is not saved: Trainer only skips the batches that it has seen"
    if args.ignore_data_skip:
        yield "ignore_data_skip starts the epoch again"
    if args.dataloader_num_workers and not args.dataloader_in_order:
        yield "dataloader_in_order=False gives batches in the order that they become ready"
    if not args.accelerator_config.use_seedable_sampler and args.train_sampling_strategy == "random":
        yield "use_seedable_sampler=False shuffles by a generator that is not saved"
    if getattr(trainer.data_collator, "mlm", False):
        yield f"{type(trainer.data_collator).__name__} draws its masks at random, ahead of the step"
    if args.auto_find_batch_size:
        yield "auto_find_batch_size may find another size"
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        yield "DeepSpeed and FSDP keep state of their own"
    elif args.world_size > 2:
        yield "on three or more ranks DistributedDataParallel sums the first step's gradients in another order"


def _find_stateful_part(trainer: Trainer, loader: object) -> object | None:
    """Return the first loader, dataset, sampler or collator of the training data that has state of its own, if any."""
    # Accelerate's wrapper always has a `state_dict`, and so has a streaming dataset, which replays exactly.
    loader = getattr(loader, "base_dataloader", loader)
    streaming_dataset = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    parts = [loader, trainer.train_dataset, trainer.data_collator]
    for part in parts:  # The list grows as the parts within each part are found.
        if hasattr(part, "load_state_dict") and not isinstance(part, streaming_dataset):
            return part
        for attribute in ("dataset", "sampler", "batch_sampler"):
            inner = getattr(part, attribute, None)
            if inner is not None and not any(inner is known for known in parts):
                parts.append(inner)
    return None
