# The MLRA paper's run (arXiv 2603.02188): 98.3B tokens, of FineWeb-Edu there. Needs data.path.
model:
  d_model: 3072
  n_layers: 24
  n_heads: 24
data:
  tokenizer: openai-community/gpt2
  seq_len: 2048
  batch_size: 480
  eval_tokens: 16777216  # ours
optimizer:
  name: adamw
  lr: 1.6e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  warmup: 2000
  decay: cosine
  final_lr: 0.1
trainer:
  max_steps: 100000
  gradient_clip_val: 1.0
  val_check_interval: 2000  # ours
  strategy: fsdp2  # ours
