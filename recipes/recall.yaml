# Associative recall of 8 pairs by a two-layer model, with accuracy logged. Under a minute.
model:
  attention: mha
  d_model: 64
  n_layers: 2
  n_heads: 8
  head_dim: 16
data:
  path: probe:recall:8
  seq_len: 32
  batch_size: 32
  eval_tokens: 16384
optimizer:
  name: muon
  lr: 5e-3
  momentum: 0.95
  warmup: 0.05
  final_lr: 0.3
trainer:
  max_steps: 800
