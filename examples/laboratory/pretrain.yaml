# A small Qwen3 with a tokenizer of its own. make_data.py writes the text.
name: lab
model:
  architecture: {model_type: qwen3, depth: 2, hidden_size: 64}
  tokenizer: {vocab_size: 1024}
data: {train: code.jsonl, seq_len: 64}
train: {duration: 1e12flops, batch_size: 16, schedule: wsd}
evals:
  val: {every: 100%}
