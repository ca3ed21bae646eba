# A fine-tuning job in llm-foundry's format, written for these tests.
variables:
  model_name: ${oc.env:BASE_MODEL}
  max_seq_len: 256
  data: data
run_name: tickets
seed: 17
max_seq_len: ${variables.max_seq_len}

model:
  name: hf_causal_lm
  pretrained: true
  pretrained_model_name_or_path: ${variables.model_name}
  use_flash_attention_2: true
  peft_config: {peft_type: LORA, task_type: CAUSAL_LM, r: 4, lora_alpha: 8, target_modules: [q_proj, v_proj]}
tokenizer:
  name: ${variables.model_name}
  kwargs:
    model_max_length: ${variables.max_seq_len}

train_loader:
  name: finetuning
  dataset:
    hf_name: json
    hf_kwargs:
      data_dir: ${variables.data}
    split: train
    max_seq_len: ${variables.max_seq_len}
    shuffle: true
  num_workers: 8
eval_loader:
  name: finetuning
  dataset:
    hf_name: json
    hf_kwargs:
      data_dir: ${variables.data}
    split: test

scheduler: {name: linear_decay_with_warmup, t_warmup: 0.25dur, alpha_f: 0.1}
optimizer: {name: decoupled_adamw, lr: 1.0e-3, betas: [0.9, 0.98], eps: 1.0e-8, weight_decay: 1.0e-5}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 0.5}

max_duration: 4ba
global_train_batch_size: 4
device_train_microbatch_size: auto
device_eval_batch_size: 2
precision: amp_bf16
eval_interval: 3e4tok
eval_first: false
save_interval: 1_000ba
save_num_checkpoints_to_keep: 1
save_folder: ./${run_name}/checkpoints

callbacks:
  speed_monitor: {window_size: 10}
  async_eval:
    interval: 2ba
    compute: {cluster: east, gpus: 1}

icl_tasks:
- label: colours
  dataset_uri: data/colours.jsonl
  icl_task_type: multiple_choice
  num_fewshot: [0, 1]
  continuation_delimiter: "\nAnswer: "
eval_gauntlet:
  weighting: EQUAL
  categories:
  - name: knowledge
    benchmarks:
    - {name: colours, num_fewshot: 0, random_baseline: 0.5}
