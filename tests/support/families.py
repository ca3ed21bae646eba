"""A tiny model of any type that transformers has, and a whole job on it in this process."""

import copy
import dataclasses

import torch
import transformers
from safetensors import safe_open
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from outlast.data.sampling.batches import Batch
from outlast.exports.exporter import write_export
from outlast.job.loader import read_job
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.runs.journal.metadata import RunMetadata
from outlast.training.optim.optimizer import Optimizer
from outlast.workers.prepare import prepare_with_plan
from outlast.workers.run_inputs import export_source_of
from support.training import CPU, learner_of

_SIZES = {
    64: "hidden_size d_model n_embd embed_dim dim emb_dim word_embed_proj_dim embedding_size embedding_dim lru_width "
    "attention_hidden_size out_hidden_size vision_output_dim projector_input_dim projector_output_dim "
    "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim n_inner d_ff dff d_inner "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size block_ff_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input "
    "head_dim global_head_dim d_head kv_channels v_head_dim mamba_d_head mamba_head_dim index_head_dim "
    "swa_head_dim router_hidden_size",
    16: "qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim rotary_dim "
    "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size index_topk laurel_rank",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_blocks "
    "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads "
    "swa_num_key_value_heads o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers encoder_layers depth",
    0: "num_kv_shared_layers",
}
SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_LATENT = {"head_dim": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID = {"layer_types": ["conv", "full_attention"] * 2}
OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3_text": _WINDOWS,
    "gemma4_text": _WINDOWS,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _HYBRID,
    "lfm2_moe": _HYBRID,
    "dots1": {"n_shared_experts": 1},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "xmod": {"default_language": "en_XX"},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "inkling2_text": {"unpadded_vocab_size": 257},
    "inkling2_loop_text": {"unpadded_vocab_size": 257},
    "kolibri1_1": {"index_num_heads": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "mamba2": {"num_heads": 4},
    "pixtral": {"image_size": 28, "patch_size": 14},
    "qwen3_5_text": {"rope_parameters": _MROPE},
    "qwen3_5_moe_text": {"rope_parameters": _MROPE},
}
_TWO_LAYERS = {"num_hidden_layers": 2}
_TWO_WINDOWS = _TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"]}
_TWO_MIXERS = _TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"]}
_SHALLOW = {
    **dict.fromkeys(("llama", "qwen3", "qwen3_moe", "jamba"), _TWO_LAYERS),
    **dict.fromkeys(("gpt_oss", "gemma4_text"), _TWO_WINDOWS),
    "qwen3_5": {"text_config": _TWO_MIXERS},
    "qwen3_5_moe": {"text_config": _TWO_MIXERS},
    "gemma3": {"text_config": _TWO_WINDOWS},
    "llama4": {"text_config": _TWO_LAYERS | {"no_rope_layer_interval": 2}},
}


def tiny_config(config_class, tokenizer, is_tower=False, **given):
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {key: size for key, size in SMALL.items() if key in fields}
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings |= _LATENT
    if is_tower:
        settings |= {key: 1 for key in settings if "layers" in key and settings[key]}
    ids = {"bos_token_id": tokenizer.bos_token_id or 1, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    ids |= dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tokenizer))
    settings |= {key: value for key, value in ids.items() if key in fields and not is_tower}
    usual = config_class() if config_class.sub_configs else None
    for key, kind in config_class.sub_configs.items():
        kind = type(part) if (part := getattr(usual, key, None)) else kind
        if kind is not transformers.AutoConfig and (part or "vision" in key):
            own = given.pop(key, {})
            settings[key] = tiny_config(kind, tokenizer, is_tower or "vision" in key or "audio" in key, **own)
    return config_class(**settings | OWN.get(config_class.model_type, {}) | given)


def stock_class(config):
    has_tower = (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config
    )
    return AutoModelForImageTextToText if has_tower and not config.is_encoder_decoder else AutoModelForCausalLM


def save_tiny(folder, model_type, tokenizer=None, **given):
    tokenizer = tokenizer or bytes_tokenizer()
    config = tiny_config(CONFIG_MAPPING[model_type], tokenizer, **given)
    with torch.device("meta"):
        size = stock_class(config).from_config(config).num_parameters()
    assert size < 5e7, f"{size:,} parameters are left"
    torch.manual_seed(0)
    model = stock_class(config).from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters() if model_type.startswith("gemma4") else ():
        if name.endswith("k_norm.weight"):  # it does not scale its scores, so at 1 any rounding would move attention
            weight.data *= 32**-0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_shallow(folder, model_type, **given):
    """`save_tiny` with two layers in place of four, for the types in which two still include every kind of layer."""
    return save_tiny(folder, model_type, **copy.deepcopy(_SHALLOW.get(model_type, {})) | given)


def stock_model(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = stock_class(config).from_pretrained(
        folder, dtype=dtype, output_loading_info=True, use_kernels=False
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval()


@torch.no_grad()
def logits_of(model, last=71):
    return model.eval()(input_ids=torch.tensor([[*range(60, 71), last]]), use_cache=False).logits.float()


def stored_names(folder):
    names = set()
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as opened:
            names |= set(opened.keys())
    return names


def train_here(job, steps=2, until=0):
    """The checks of `outlast check`, then steps on all the rows. Returns the plan, the learner, and the losses."""
    _, plan = prepare_with_plan(read_job(job))
    learner = learner_of(plan)
    optimizer = Optimizer(learner.strategy.weights, plan.job.train, CPU, "fp32")
    batch = Batch.of(plan.data.train, range(len(plan.data.train)))
    losses = []
    while len(losses) < steps and min(losses, default=1) > until:
        losses.append(float(learner.step(len(losses), batch, optimizer, plan.job.train.lr)["loss"]))
    return plan, learner, losses


def export_here(plan, learner, name, folder):
    return exports_here(plan, learner, {name: folder})[name]


def exports_here(plan, learner, folders):
    """Writes the job's export of each name into that name's folder, from the learner's weights. Returns `folders`."""
    weights = {key: weight.detach().clone() for key, weight in learner.strategy.weights.items()}
    source = export_source_of(plan.job, None, weights, RunMetadata(precision="fp32"))
    for name, folder in folders.items():
        folder.mkdir()
        write_export(source, plan.job.exports[name], name, folder)
    return folders
