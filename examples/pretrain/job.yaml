# A tiny Qwen3 from scratch, on bytes. It downloads nothing.
name: pretrain
model:
  architecture:
    model_type: qwen3
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 16
  tokenizer: bytes
data: {train: tables.txt, seq_len: 64, validation: 0.1}
train: {duration: 200steps, batch_size: 16, lr: 3e-3}
