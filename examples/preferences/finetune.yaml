# First of two: learn the form of an answer. Run both from this folder, so that dpo.yaml finds this run.
name: finetune
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
data: {train: answers.jsonl, validation: 0.125}
