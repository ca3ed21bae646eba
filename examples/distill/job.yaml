# A two-layer student learns from a teacher's whole distribution. The two must share a tokenizer.
name: distill
model:
  architecture:
    {model_type: llama, hidden_size: 64, intermediate_size: 256, num_hidden_layers: 2, num_attention_heads: 2}
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../demo/train.jsonl
  validation: ../demo/validation.jsonl
train:
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
  kd_ratio: 0.5
  duration: 3epochs
