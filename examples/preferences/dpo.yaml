# Second of two: prefer the plain answer to the padded one. Rows with chosen and rejected imply DPO.
name: dpo
model:
  pretrained: runs/finetune # a run folder stands for its export
  lora: {rank: 8}
data: {train: pairs.jsonl, validation: 0.25}
train: {duration: 2epochs, beta: 0.1}
