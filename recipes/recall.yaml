# Associative recall of 16 pairs by a two-layer model, with accuracy logged.
model:
  attention: mha
  d_model: 64
  n_layers: 2
  n_heads: 4
data:
  path: probe:recall:16
  seq_len: 64
  batch_size: 32
  eval_tokens: 16384
optimizer:
  lr: 3e-3
trainer:
  max_steps: 2000
