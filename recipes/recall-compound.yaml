# Recall of 16 pairs whose keys have two parts. About a minute.
model: {attention: mha, d_model: 64, n_layers: 2, n_heads: 4, conv: 4}
data:
  path: probe:compound:16
  seq_len: 96
  batch_size: 16
  eval_tokens: 16384
optimizer: {name: muon, lr: 1e-2, momentum: 0.95, warmup: 0.05, final_lr: 0.3}
trainer:
  max_steps: 600
