# Adapters on frozen 4-bit weights. Needs the qlora extra. Add `dora: true` to lora for DoRA.
name: qlora
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  quantize: nf4
  lora: {rank: 8, alpha: 16, dropout: 0.05}
data:
  train: ../demo/train.jsonl
  validation: ../demo/validation.jsonl
train: {duration: 2epochs}
exports:
  model: {format: hf}
  adapter: {format: adapter}
