# GPT-2's medium shape, on 7.3B tokens. For a node of GPUs. Needs data.path.
model:
  d_model: 1024
  n_layers: 24
  n_heads: 16
data:
  tokenizer: openai-community/gpt2
  seq_len: 2048
  batch_size: 256
  eval_tokens: 4194304
optimizer:
  lr: 6e-4
  betas: [0.9, 0.95]
  warmup: 700
trainer:
  max_steps: 14000
