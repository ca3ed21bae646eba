# Teach a small chat model what outlast is. Its answers are learned by heart, so the rate is high and the epochs many.
name: demo
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: train.jsonl
  validation: validation.jsonl
train:
  duration: 6epochs
  batch_size: 4
  lr: 1.5e-3
evals:
  val: {every: 50%}
