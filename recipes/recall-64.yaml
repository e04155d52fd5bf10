# Associative recall of 64 pairs, which loads a small cache. About a minute.
model: {attention: mha, d_model: 64, n_layers: 2, n_heads: 4, conv: 4}
data:
  path: probe:recall:64
  seq_len: 256
  batch_size: 8
  eval_tokens: 16384
optimizer: {name: muon, lr: 1e-2, momentum: 0.95, warmup: 0.05, final_lr: 0.3}
trainer:
  max_steps: 600
