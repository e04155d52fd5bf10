# Following 4 chains for 2 hops each, with three layers. About a minute.
model: {attention: mha, d_model: 64, n_layers: 3, n_heads: 4, conv: 4}
data:
  path: probe:hops:4:2
  seq_len: 48
  batch_size: 32
  eval_tokens: 16384
optimizer: {name: muon, lr: 1e-2, momentum: 0.95, warmup: 0.05, final_lr: 0.3}
trainer:
  max_steps: 1000
