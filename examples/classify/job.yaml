# Sort support tickets. The tickets and their labels are made up, by a model; held_out.csv has other sentences.
name: classify
model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {}}
data:
  train: tickets.csv
  validation: held_out.csv
  format: {prompt: "Ticket: {text}", completion: "{label}"}
train: {duration: 2epochs, batch_size: 4, lr: 1e-3}
evals:
  labels: {type: generate, match: label, max_new_tokens: 6}
exports:
  model: {format: gguf}
