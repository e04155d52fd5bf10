# GPT-2's smallest shape, on 2.6B tokens. For one GPU or more. Needs data.path.
model:
  d_model: 768
  n_layers: 12
  n_heads: 12
data:
  tokenizer: openai-community/gpt2
  seq_len: 1024
  batch_size: 512
  eval_tokens: 4194304
optimizer:
  lr: 1e-3
  betas: [0.9, 0.95]
  warmup: 700
trainer:
  max_steps: 5000
