# 1.3B parameters on 26B tokens. For a node of GPUs or more. Needs data.path.
model:
  d_model: 2048
  n_layers: 24
  n_heads: 16
data:
  tokenizer: openai-community/gpt2
  seq_len: 2048
  batch_size: 512
  eval_tokens: 4194304
optimizer:
  lr: 3e-4
  betas: [0.9, 0.95]
  warmup: 700
trainer:
  max_steps: 25000
