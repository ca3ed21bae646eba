"""Imported by the tests' template: what each of thousands of forks would otherwise do anew. No tensor work."""

import torch._inductor.compile_fx  # noqa: F401  (most of the time that bitsandbytes takes to import)
import transformers.trainer  # noqa: F401
from transformers import LlamaForCausalLM, Qwen3ForCausalLM
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import outlast.workers.model_set_up  # noqa: F401
import support.in_rank  # noqa: F401
from outlast.job.resolved import DataSpec, ModelJob, ModelSpec, PlannedTrain, TrainingJob
from outlast.job.settings.job import Job

for settings in (Job, ModelJob, TrainingJob, ModelSpec, DataSpec, PlannedTrain):
    settings.model_rebuild()
for model in (LlamaForCausalLM, Qwen3ForCausalLM):
    # The first call compiles a thousand patterns, which is over half of what a tiny model's worker does.
    get_checkpoint_conversion_mapping(model.config_class.model_type)
