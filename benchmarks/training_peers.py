"""What the peers of the training benchmarks share.

They read the job file that outlast is given, so the model, each step's rows, the precision and the optimizer are the
same. Trained weights and optimizer state are fp32. Each prints a JSON line for each step, with the tokens so far.
"""

import json
import time
from pathlib import Path

import torch
from huggingface_hub import is_offline_mode
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch._dynamo.utils import calculate_time_spent
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# transformers may fetch kernels from the hub as it loads a model, which it cannot do offline.
LOADING = {"device_map": DEVICE} | ({"use_kernels": False} if is_offline_mode() else {})


def report(**values) -> None:
    """Print one JSON line of a step's values, with a time that leaves out all that torch has spent compiling."""
    if DEVICE == "cuda":
        values["gpu_bytes"] = torch.cuda.max_memory_allocated()
    compiling = calculate_time_spent()["total_wall_time"]
    print(json.dumps({**values, "compiling": compiling, "time": time.time() - compiling}), flush=True)


def load_model(job, peer_settings):
    """Return the job's model, with any adapters, compiled as the peer's settings say."""
    torch.manual_seed(0)
    if "architecture" in job["model"]:
        config = AutoConfig.for_model(**job["model"]["architecture"])
        model = base = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    elif "lora" not in job["model"]:
        model = base = AutoModelForCausalLM.from_pretrained(job["model"]["pretrained"], dtype=torch.float32, **LOADING)
    else:
        dtype = torch.bfloat16 if job["train"]["precision"] == "bf16" else torch.float32
        options = {"dtype": dtype, **LOADING}
        if job["model"].get("quantize"):
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        base = AutoModelForCausalLM.from_pretrained(job["model"]["pretrained"], **options)
        rank, alpha = job["model"]["lora"]["rank"], job["model"]["lora"]["alpha"]
        lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules="all-linear")
        if hasattr(base.config, "num_experts"):
            lora.target_modules = {"q_proj", "k_proj", "v_proj", "o_proj"}
            lora.target_parameters = ["experts.gate_up_proj", "experts.down_proj"]
            base.set_experts_implementation(peer_settings["experts"])
        model = get_peft_model(base, lora)
        for module in model.modules():
            if isinstance(module, LoraLayer):
                # Autocast would cast them straight back.
                module.cast_input_dtype_enabled = False
    # Windows have one shape, and conversations a new one in each pass.
    dynamic = "lora" in job["model"]
    if peer_settings["compile"] == "model":
        model.compile(dynamic=dynamic)
    if peer_settings["compile"] == "layers":
        base.loss_function = torch.compile(base.loss_function, dynamic=dynamic)
        for layer in base.model.layers:
            layer.compile(dynamic=dynamic)
    return model


def load_rows(job, path):
    """Return windows of bytes, or conversations and pairs in TRL's forms, sorted by length within each step."""
    if str(path).endswith(".txt"):
        text, size = Path(path).read_bytes(), job["data"]["seq_len"]
        return [{"input_ids": list(text[start : start + size])} for start in range(0, len(text) - size + 1, size)]
    lines, size = Path(path).read_text().splitlines(), job["train"]["batch_size"]
    steps = (sorted(lines[start : start + size], key=len) for start in range(0, len(lines), size))
    rows = [json.loads(line) for step in steps for line in step]
    if job["model"].get("tokenizer") == "bytes":
        tokens = ((list(row["prompt"].encode()), [*row["completion"].encode(), 256]) for row in rows)
        return [{"input_ids": q + a, "labels": [-100] * len(q) + a, "prompt_length": len(q)} for q, a in tokens]
    return [
        {"prompt": row["messages"][:1], "completion": row["messages"][1:]} if "messages" in row else row for row in rows
    ]


def steps_of(job) -> int:
    return int(job["train"]["duration"].removesuffix("steps"))


def rows_at_once(peer_settings) -> int:
    return int(peer_settings["batch"].removesuffix("flat"))


def trl_settings(job, folder: Path, peer_settings) -> dict:
    """Return the arguments of TRL's configs that match the job's settings and outlast's defaults."""
    at_once = rows_at_once(peer_settings)
    return {
        "output_dir": str(folder / "trl"),
        "use_cpu": DEVICE == "cpu",
        "bf16": job["train"]["precision"] == "bf16",
        "max_steps": steps_of(job),
        "per_device_train_batch_size": at_once,
        "per_device_eval_batch_size": at_once,
        "gradient_accumulation_steps": job["train"]["batch_size"] // at_once,
        "use_liger_kernel": peer_settings.get("liger", False),
        "optim": "adamw_torch_fused",
        "learning_rate": job["train"]["lr"],
        "adam_beta2": 0.95,
        "weight_decay": 0.01,
        "warmup_steps": 0.05,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
        "train_sampling_strategy": "sequential",
        "max_length": job["data"]["seq_len"],
        "dataloader_pin_memory": DEVICE == "cuda",
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }
