# Learn which of two numbers is larger, from rewards alone. pairs.csv has 900 different pairs, drawn at random.
name: rewards
model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {}}
data:
  train: pairs.csv
  format: {prompt: "Which is larger, {a} or {b}?", completion: "{larger}"}
  system: "Answer with the number alone."
  validation: 0.2
train:
  rewards:
    - {match: last_number}
    - {function: rewards.py:tidy, weight: 0.2}
  max_new_tokens: 6
  duration: 60steps
  lr: 2e-4
evals:
  val: {match: last_number, every: 50%, max_new_tokens: 128}
